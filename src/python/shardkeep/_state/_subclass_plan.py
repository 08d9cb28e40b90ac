"""Matches a tensor subclass against what is stored, for a load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError, as_error, name_of
from shardkeep._state._stored import Entry, Node
from shardkeep._torch import _subclasses
from shardkeep._torch._subclasses import DESCRIPTION, is_label

_Ask = Callable[[Node, Any], Callable[[], Any]]


def _mismatch(reason: str) -> UnfitError:
    return UnfitError(reason, ErrorCode.MISMATCH)


def check_same_shard(node: Node, label: str | None) -> None:
    """`label` is that of this rank's shard, if what is at `node` is wanted shard by shard."""
    is_stored_apart = any(map(is_label, node.children))
    if node.exists and (label not in node.children if label else is_stored_apart):
        reason = "its blocks do not follow rows, so it loads only into the layout that saved it"
        raise as_error(_mismatch(reason), node.key)


def refuse_without_template(node: Node) -> None:
    if DESCRIPTION in node.children:
        reason = "it is stored as a tensor subclass; put a tensor of that class in its place"
        raise as_error(_mismatch(reason), node.key)


def plan_subclass(node: Node, item: Any, tensor: _Ask, value: _Ask) -> Callable[[Any], Any]:
    """For when `item` is one, or one is stored. The result returns what it is given."""
    local = _subclasses.local_of(item)
    if not _subclasses.is_subclass(item):
        if local is item or local.numel():
            refuse_without_template(node)
        return lambda given: given
    if node.entry is Entry.TENSOR:
        raise _mismatch(
            f"it is a {name_of(type(local))}, but a plain tensor is stored; load the model first, "
            "and quantize it afterwards"
        )
    parts = []
    for steps, part in _subclasses.parts_of(item).items():
        check_same_shard(node[steps[0]], str(steps[1]) if steps[1:] else None)
        parts.append(tensor(node.find(steps), part))
    description = value(node[DESCRIPTION], None) if node[DESCRIPTION].exists else lambda: None

    def finish(given: Any) -> Any:
        for part in parts:
            part()
        if stored := description():
            _subclasses.set_numbers(item, stored[1])
        return given

    return finish
