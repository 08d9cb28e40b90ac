"""Matches a nested state against what is stored, for a load."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error, naming
from shardkeep._paths import Step, dotted, index_step, integers_as_text, is_step, quoted
from shardkeep._state import _values
from shardkeep._state._absorb import copy_containers
from shardkeep._state._flatten import check_root, check_steps
from shardkeep._state._loader_plan import if_as_many_ranks
from shardkeep._state._module_plan import ModulePlan
from shardkeep._state._optimizer_plan import OptimizerPlan
from shardkeep._state._requests import Filled, Finish, Requests
from shardkeep._state._stored import Node
from shardkeep._state._types import is_called
from shardkeep._torch import _dtypes, _instances, _optimizers, _partitions, _subclasses
from shardkeep._torch._checks import check_gathered
from shardkeep._torch._kinds import (
    Kind,
    counts_own_batches,
    is_loader,
    is_plain,
    is_sharded,
    is_torch_tensor,
    kind_of,
    may_grow,
    set_state,
    state_of,
)
from shardkeep._torch._modules import ModuleState
from shardkeep._torch._names import find_renamed, is_extra_state


def _is_outgrown(item: Any, node: Node) -> bool:
    """Whether an object's tensor does not fit, and is of a kind that changes with use."""
    if is_sharded(item) or _subclasses.is_subclass(item) or not node.exists:
        return False
    code = _dtypes.code_of(item.dtype)
    is_float = code in _dtypes.CAST
    if node.has_shape_of(item):
        return node.code != code and not (is_float and node.code in _dtypes.CAST)
    return math.prod(item.shape) <= 1 or not is_float or any(map(is_extra_state, node.key))


class Unflattener:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._names = _optimizers.ParameterNames()
        self._scalars: dict[int, object] = {}  # Those in objects, by their ids.
        self._optimizers: list[tuple[Node, Any, list[Finish]]] = []

    def plan(self, root: object, stored: Node) -> Finish:
        """Asks for what `root` needs. The result then puts that in place, and returns it."""
        check_root(root)
        self._requests.complete = kind_of(root) not in (Kind.DICT, Kind.SEQUENCE, Kind.INSTANCE)
        self._requests.needs_classes = True
        finish = self._plan(stored, root, in_object=False)
        for node, optimizer, planned in self._optimizers:  # When all parameters have their names.
            planned.append(naming(node.key, functools.partial(self._optimizer, node, optimizer)))
        self._optimizers.clear()  # They refer back to us, and would keep the state alive.
        self._requests.refuse_unsharded_optimizers()
        return finish

    def _plan(self, node: Node, item: Any, in_object: bool) -> Finish:
        """`in_object`: it goes to a `load_state_dict`, which should get just what was saved."""
        try:  # Not `naming`, since this runs for every tensor.
            finish = self._plan_by_kind(node, item, in_object)
        except Error:
            raise
        except Exception as cause:
            raise as_error(cause, node.key) from cause
        return finish if type(finish) is Filled else functools.partial(naming, node.key, finish)

    def _plan_by_kind(self, node: Node, item: Any, in_object: bool) -> Finish:
        kind = kind_of(item)
        if kind is Kind.TENSOR:
            self._names.add_tensor(item, node.key)
            if in_object and _is_outgrown(item, node) and not getattr(item, "requires_grad", False):
                return self._requests.whole(node, item)
            if in_object and self._is_alias(item, node):
                return self._alias(node, item)
            return self._requests.tensor(node, item)
        if kind is Kind.PER_RANK:
            return self._requests.per_rank(node, item)
        if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
            self._requests.check_object(node)
            self._requests.pass_over_value(node)
        if kind is Kind.MODULE:
            return self._module(node, item)
        if kind is Kind.OPTIMIZER:
            planned: list[Finish] = []
            self._optimizers.append((node, item, planned))
            return lambda: planned[0]()
        if kind is Kind.STATEFUL:
            return self._stateful(node, item)
        if kind is Kind.INSTANCE:
            return self._instance(node, item, in_object)
        if kind is Kind.VALUE:
            if not in_object:  # What could not be saved is not silently replaced.
                _values.encode(item, node.key)
        elif in_object and node.is_value and may_grow(item):
            return self._requests.whole(node, item)
        elif not node.key or not is_plain(item) or self._asks_by_key(node, item, in_object):
            self._requests.pass_over_value(node)
            return (self._dict if kind is Kind.DICT else self._sequence)(node, item, in_object)
        return self._requests.whole(node, item)

    def _is_alias(self, item: Any, node: Node) -> bool:
        """Whether it is a scalar that stands at an earlier key too, as a fresh scheduler's do."""
        if not is_torch_tensor(item) or is_sharded(item) or item.numel() != 1 or item.requires_grad:
            return False
        is_known = id(item) in self._scalars
        self._scalars[id(item)] = item
        return is_known and node.exists

    def _alias(self, node: Node, item: Any) -> Finish:
        own = item.clone()
        filled = self._requests.tensor(node, own)
        return lambda: item if own.equal(item) else filled()

    @staticmethod
    def _asks_by_key(node: Node, item: Any, in_object: bool) -> bool:
        """Whether a plain container says which keys it wants, and is not just a placeholder."""
        if in_object or not isinstance(item, Mapping) or not item:
            return False
        return bool(node.children) and not node.is_value and all(map(is_step, item))

    def _dict(self, node: Node, item: Mapping[Any, Any], in_object: bool) -> Finish:
        check_steps(item)
        if not node.key and not in_object and not isinstance(item, MutableMapping):
            raise UnfitError("a mapping that cannot be changed cannot be loaded into")
        if texts := integers_as_text(item, node.children):
            node.children = {number: node.children[text] for number, text in texts.items()}
        renamed = find_renamed(item, node.children)
        parts, has_own_steps = {}, node.own_steps is not None
        for name, part in item.items():
            child = node[renamed.get(name, name)]
            if has_own_steps and self._requests.is_only_others(node, name) and is_plain(part):
                self._refuse_unless_dropped(child, in_object)
            elif not in_object or child.exists or not is_plain(part):
                parts[name] = self._plan(child, part, in_object)
        further = self._further_keys(node, item, in_object) - set(renamed.values())
        if further:
            self._requests.templates.setdefault(node.key, item)
        parts.update({step: self._requests.whole(node[step]) for step in further})
        if further or in_object:
            self._requests.ask_for_notes()

        def finish() -> Any:
            is_ordered = further or (in_object and self._requests.saved_order(node))
            order = dict.fromkeys([*(self._requests.order_of(node) if is_ordered else ()), *parts])
            return self._requests.absorber.refill_dict(
                item, {name: parts[name]() for name in order if name in parts}
            )

        return finish

    @staticmethod
    def _refuse_unless_dropped(node: Node, in_object: bool) -> None:
        """An object is given what it saved, so it loses a key that only other ranks had."""
        if not in_object:
            reason = f"{quoted(node.key)} was saved by other ranks, but not by this one"
            raise Error(ErrorCode.MISMATCH, reason, key=dotted(node.key))

    def _further_keys(self, node: Node, item: Mapping[Any, Any], in_object: bool) -> set[Step]:
        """The stored keys that `item` lacks and takes. Another rank must ask for the rest."""
        if not (in_object or (node.key and is_plain(item))) or node.children.keys() <= item.keys():
            return set()
        further = {
            step for step in self._requests.steps_to_take(node) - item.keys() if is_step(step)
        }
        if in_object and may_grow(item):
            return further
        return {step for step in further if node[step].is_plain}

    def _sequence(self, node: Node, item: Any, in_object: bool) -> Finish:
        is_fixed = not node.key and isinstance(item, tuple) and not in_object
        if is_fixed and any(kind_of(p) is Kind.VALUE or isinstance(p, tuple) for p in item):
            raise UnfitError("the values in a tuple cannot be replaced; use a list or a dict")
        grows = (node.key or in_object) and may_grow(item)
        if grows:
            self._requests.templates[node.key] = item
        nodes = [node[index_step(item, index)] for index in range(len(item))]
        steps = self._requests.steps_to_take(node) if grows else set()
        while grows and in_object and steps and nodes and nodes[-1].key[-1] not in steps:
            nodes.pop()
        for child in nodes:
            if self._requests.is_only_others(node, child.key[-1]):
                self._refuse_unless_dropped(child, in_object)
        parts = [
            self._plan(child, part, in_object) for child, part in zip(nodes, item, strict=False)
        ]
        while (step := index_step(item, len(parts))) in steps:
            parts.append(self._requests.whole(node[step]))
        return lambda: self._requests.absorber.refill_sequence(item, [part() for part in parts])

    def _instance(self, node: Node, item: Any, in_object: bool) -> Finish:
        requests, contents = self._requests, _instances.contents_of(item)
        if not node.key and _instances.is_frozen(item):
            raise UnfitError("a frozen dataclass cannot be loaded into; put it in a dict")
        is_encoded = _instances.ENCODED in contents
        is_by_key = bool(node.children) and not node.is_value
        if not is_by_key and (node.exists or is_plain(item)):
            return requests.whole(node, item)
        if is_encoded != (_instances.ENCODED in node.children) and node.exists:
            return requests.whole(node, item)
        requests.pass_over_value(node)
        requests.ask_for_notes()
        requests.templates[node.key] = item
        if is_encoded:
            return self._encoded(node[_instances.ENCODED], item, contents[_instances.ENCODED])
        filled = self._dict(node, contents, in_object)

        def finish() -> Any:
            name = requests.notes.classes.get(node.key)
            if name is None or is_called(type(item), name) or not node.key:
                return requests.absorber.refill_record(item, filled())
            return requests.classes_at(node, item).make(name, filled(), None)

        return finish

    def _encoded(self, node: Node, item: Any, encoded: Any) -> Finish:
        """Its tensors may have any shapes, unless some are sharded."""
        room = copy_containers(encoded)
        filled = (
            self._requests.whole(node, room) if may_grow(room) else self._plan(node, room, True)
        )
        decode = _instances.codecs[type(item)].decode
        return lambda: decode(filled()) if node.exists else item

    def _stateful(self, node: Node, item: Any) -> Finish:
        if counts_own_batches(item) and node.exists:
            return if_as_many_ranks(node, item, self._object(node, item), self._requests)
        return self._object(node, item)

    def _object(self, node: Node, item: Any) -> Finish:
        if not node.exists or node.is_value or (node.key and is_loader(item) and node.is_plain):
            return self._requests.whole(node, item)
        state = self._plan(node, copy_containers(state_of(item)), True)

        def finish() -> Any:
            set_state(item, state())
            return item

        return finish

    def _module(self, node: Node, module: Any) -> Finish:
        state = ModuleState(module)
        for name, parameter in state.parameters:
            naming((*node.key, name), functools.partial(check_gathered, parameter))
            self._names.add(parameter, (*node.key, name))
        return ModulePlan(node, state, self._requests, self._plan).finish

    def _optimizer(self, node: Node, given: Any) -> Finish:
        optimizer = _partitions.as_ordinary(given, self._names)
        if not node.exists:
            return self._requests.value(node, given)
        packed = optimizer.state_dict()
        slots = _optimizers.find_slots(optimizer, packed, self._names)
        if slots is None:
            return self._stateful(node, given)
        plan = functools.partial(self._plan, in_object=True)
        planned = OptimizerPlan(node, optimizer, packed, slots, self._requests, plan)

        def finish() -> Any:
            planned.finish()
            return given

        return finish
