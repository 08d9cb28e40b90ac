"""Loads what `save_pretrained` wrote into a model that has other tensors in memory.

The experts of a layer, say, are one tensor in memory and three for each expert on disk.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from shardkeep._errors import UnfitError
from shardkeep._hub import _models
from shardkeep._hub._splices import Splice, Traced
from shardkeep._runtime._nesting import items_of
from shardkeep._runtime._reports import logger
from shardkeep._state._stored import Entry, Node
from shardkeep._torch._kinds import Kind, kind_of
from shardkeep._torch._names import tensors_of


def _splices_by_name(model: Any, node: Node) -> dict[str, list[Splice]]:
    """For each tensor in memory that has a part below `node`. The engine will miss the others."""
    blueprint = _models.blueprint_of(model)
    tensors = {
        name: Traced.whole((*node.key, name), tensor.shape)
        for name, tensor in tensors_of(blueprint).items()
    }
    found = defaultdict(list)
    for name, tensor in _models.on_disk(blueprint, tensors).items():
        for splice in tensor.splices((*node.key, name)):
            found[str(splice.source.key[-1])].append(splice)
    return {
        name: splices
        for name, splices in found.items()
        if any(node[splice.target.key[-1]].entry is Entry.TENSOR for splice in splices)
    }


def _join_parts_of(module: Any, node: Node) -> list[Splice]:
    model = _models.unwrap(module)
    if not _models.is_pretrained(model):
        return []
    names, stored = tensors_of(module).keys(), node.children.keys()
    if stored <= names:
        return []
    try:
        found = _splices_by_name(model, node)
    except UnfitError as reason:
        logger.warning("the model's tensors are looked for under their names in memory: %s", reason)
        return []
    if found.keys() <= stored:  # It has the names in memory, and some others.
        return []
    joined = {}
    for name, parts in found.items():
        child = joined[name] = Node(parts[0].source.key)
        child.entry, child.is_plain = Entry.TENSOR, False
        child.code = next(filter(None, (node[part.target.key[-1]].code for part in parts)))
        child.shape = list(parts[0].source.shape)
    splices = [splice for each in found.values() for splice in each]
    for splice in splices:
        node.children.pop(splice.target.key[-1], None)
    node.children.update(joined.items())
    return splices


def join_parts(item: Any, node: Node) -> list[Splice]:
    """Gives the tree at `node` the tensors that the models in `item` have in memory.

    The result says where the parts of those are stored.
    """
    if kind_of(item) is Kind.MODULE:
        return _join_parts_of(item, node)
    children = ((part, node.children.get(step)) for step, part in items_of(item))
    return [
        splice
        for part, child in children
        if child is not None and child.children
        for splice in join_parts(part, child)
    ]
