"""Matches a nested state against what is stored, for a load."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

from shardkeep import _optimizers, _values
from shardkeep._absorb import refill_dict, refill_sequence
from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._flatten import check_root, check_steps
from shardkeep._kinds import (
    Kind,
    is_plain,
    is_sharded,
    is_torch_tensor,
    kind_of,
    parts_of,
    set_state,
    state_of,
)
from shardkeep._names import Unwrapper, find_renamed
from shardkeep._paths import LIST, Step, index_step, is_step
from shardkeep._requests import Finish, Requests, naming
from shardkeep._stored import Entry, Node


def _may_grow(item: Any) -> bool:
    """Beside shards or models, what else is stored is another rank's, or is far too large."""
    if is_sharded(item) or kind_of(item) in (Kind.MODULE, Kind.OPTIMIZER):
        return False
    return all(_may_grow(part) for part in parts_of(item))


class Unflattener:
    """Asks `requests` for what `root` needs. `finish` then puts it in place, and returns it."""

    def __init__(self, root: object, stored: Node, requests: Requests) -> None:
        check_root(root)
        self._requests = requests
        self._names = _optimizers.ParameterNames()
        self._optimizers: list[tuple[Node, Any, list[Finish]]] = []
        self.finish = self._plan(stored, root, in_object=False)
        for node, optimizer, planned in self._optimizers:  # When all parameters have their names.
            planned.append(naming(node.key, functools.partial(self._optimizer, node, optimizer)))

    def _plan(self, node: Node, item: Any, in_object: bool) -> Finish:
        """`in_object`: it goes to a `load_state_dict`, which should get just what was saved."""
        finish = naming(node.key, lambda: self._plan_by_kind(node, item, in_object))
        return lambda: naming(node.key, finish)

    def _plan_by_kind(self, node: Node, item: Any, in_object: bool) -> Finish:
        kind = kind_of(item)
        if kind is Kind.TENSOR:
            if getattr(item, "requires_grad", False):
                self._names.add(item, node.key)
            return self._requests.tensor(node, item)
        if kind is Kind.PER_RANK:
            return self._requests.per_rank(node, item)
        if kind is Kind.MODULE:
            return self._module(node, item)
        if kind is Kind.OPTIMIZER:
            planned: list[Finish] = []
            self._optimizers.append((node, item, planned))
            return lambda: planned[0]()
        if kind is Kind.STATEFUL:
            return self._stateful(node, item)
        if kind is Kind.VALUE:
            _values.encode(item, node.key)  # What could not be saved is not silently replaced.
        elif not node.key or not is_plain(item) or self._asks_by_key(node, item, in_object):
            return (self._dict if kind is Kind.DICT else self._sequence)(node, item, in_object)
        return self._requests.whole(node, item)

    @staticmethod
    def _asks_by_key(node: Node, item: Any, in_object: bool) -> bool:
        """Whether a plain container says which keys it wants, and is not just a placeholder."""
        if in_object or not isinstance(item, Mapping) or not item:
            return False
        return bool(node.children) and all(map(is_step, item))

    def _dict(self, node: Node, item: Mapping[Any, Any], in_object: bool) -> Finish:
        check_steps(item)
        if not node.key and not in_object and not isinstance(item, MutableMapping):
            raise UnfitError("a mapping that cannot be changed cannot be loaded into")
        renamed = find_renamed(item, node.children)
        parts = {}
        for name, part in item.items():
            child = node[renamed.get(name, name)]
            if child.exists or not in_object or not is_plain(part):
                parts[name] = self._plan(child, part, in_object)
        further = self._further_keys(node, item, in_object) - set(renamed.values())
        parts.update({step: self._requests.whole(node[step]) for step in further})
        if not further:
            return lambda: refill_dict(item, {name: part() for name, part in parts.items()})
        self._requests.ask_for_notes()

        def finish() -> Any:
            order = dict.fromkeys([*self._requests.order_of(node), *parts])
            return refill_dict(item, {name: parts[name]() for name in order if name in parts})

        return finish

    @staticmethod
    def _further_keys(node: Node, item: Mapping[Any, Any], in_object: bool) -> set[Step]:
        """The stored keys that `item` lacks and takes. The rest are reported as unused."""
        further = {step for step in node.children if step not in item and is_step(step)}
        if not further or (in_object and _may_grow(item)):
            return further
        if in_object or (node.key and is_plain(item)):
            return {step for step in further if node[step].is_plain}
        return set()

    def _sequence(self, node: Node, item: Any, in_object: bool) -> Finish:
        is_fixed = not node.key and isinstance(item, tuple) and not in_object
        if is_fixed and any(kind_of(p) is Kind.VALUE or isinstance(p, tuple) for p in item):
            raise UnfitError("the values in a tuple cannot be replaced; use a list or a dict")
        parts = [
            self._plan(node[index_step(item, i)], part, in_object) for i, part in enumerate(item)
        ]
        grows = (node.key or in_object) and _may_grow(item)
        while grows and (child := node[index_step(item, len(parts))]).exists:
            parts.append(self._requests.whole(child))
        return lambda: refill_sequence(item, [part() for part in parts])

    def _stateful(self, node: Node, item: Any) -> Finish:
        if not node.exists:
            return self._requests.value(node, item)
        # A `state_dict` may be costly or have effects, and is needed only for its tensors.
        state = (
            self._requests.whole(node) if node.is_plain else self._plan(node, state_of(item), True)
        )

        def finish() -> Any:
            set_state(item, state())
            return item

        return finish

    def _module(self, node: Node, module: Any) -> Finish:
        tensors = module.state_dict()  # First, since FSDP2 then puts its shards back.
        unwrapped = Unwrapper(module)
        names = unwrapped.rename(tensors)
        renamed = find_renamed(names, node.children)
        nodes = {name: node[renamed.get(name, name)] for name in names}
        aliases: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            self._names.add(parameter, (*node.key, unwrapped(name)))
            aliases.setdefault(id(parameter), []).append(unwrapped(name))
        for twins in aliases.values():  # Hugging Face stores tied weights under one name.
            absent = [name for name in twins if name in nodes and not nodes[name].exists]
            if len(absent) < len(twins):
                for name in absent:
                    del nodes[name]
        parts = {names[n]: self._plan(child, tensors[names[n]], True) for n, child in nodes.items()}

        # The tensors are loaded by then. This is for hooks, extra state, and those that are copies.
        def finish() -> Any:
            tensors.update({name: part() for name, part in parts.items()})
            module.load_state_dict(tensors)
            return module

        return finish

    def _optimizer(self, node: Node, optimizer: Any) -> Finish:
        if not node.exists:
            return self._requests.value(node, optimizer)
        packed = optimizer.state_dict()
        slots = _optimizers.find_slots(optimizer, packed, self._names)
        if slots is None:
            return self._stateful(node, optimizer)
        states = self._parameter_states(node["state"], optimizer, packed["state"], slots)
        groups = self._groups(node["param_groups"], packed["param_groups"])
        others = {
            name: self._plan(node[name], packed.get(name), True)
            for name in node.children.keys() - {"state", "param_groups"}
        }

        def finish() -> Any:
            loaded = {position: state() for position, state in states.items()}
            whole = {name: part() for name, part in others.items()}
            whole["state"] = {position: state for position, state in loaded.items() if state}
            whole["param_groups"] = groups()
            _optimizers.install(optimizer, whole, slots)
            return optimizer

        return finish

    def _groups(self, node: Node, live: list[dict[str, Any]]) -> Finish:
        def check(count: int) -> None:
            if count != len(live):
                reason = f"it has {len(live)} parameter groups, but {count} are stored"
                raise UnfitError(reason, ErrorCode.MISMATCH)

        settings = [_optimizers.settings_of(group) for group in live]
        if node.children:
            check(len(node.children))
            parts = [self._plan(node[LIST, i], group, True) for i, group in enumerate(settings)]
        else:  # From a `state_dict` that the caller took.
            whole = self._requests.value(node, settings)

        def finish() -> list[dict[str, Any]]:
            loaded = [part() for part in parts] if node.children else whole()
            check(len(loaded))
            return [
                _optimizers.settings_of(group) | {"params": own["params"]}
                for group, own in zip(loaded, live, strict=True)
            ]

        return finish

    def _parameter_states(
        self, node: Node, optimizer: Any, live: Mapping[int, Any], slots: list[_optimizers.Slot]
    ) -> dict[int, Finish]:
        named = [step for step in node.children if isinstance(step, str)]
        if named and all(isinstance(slot.name, int) for slot in slots):
            raise UnfitError(
                f"its state is stored by the names of parameters, such as {min(named)!r}; put the "
                "model in the same state, under the key that it was saved with",
                ErrorCode.MISMATCH,
            )
        if not named and any(step not in range(len(slots)) for step in node.children):
            reason = f"it has {len(slots)} parameters, but the state of more is stored"
            raise UnfitError(reason, ErrorCode.MISMATCH)
        if node.is_value:  # No parameter had tensors, and the caller took the `state_dict`.
            whole = functools.cache(self._requests.value(node, {}))
            return {
                slot.position: functools.partial(lambda at: whole().get(at), slot.position)
                for slot in slots
            }
        states = {}
        for slot in slots:
            child = node[slot.name if named else slot.position]
            if child.exists or named or not node.exists:
                own = live.get(slot.position, {})
                states[slot.position] = self._parameter_state(child, optimizer, slot.parameter, own)
        return states

    def _parameter_state(self, node: Node, optimizer: Any, parameter: Any, live: Any) -> Finish:
        if not node.exists:
            return self._requests.value(node, live)
        if not node.children or not isinstance(live, Mapping):
            return self._requests.whole(node)
        room: dict[Step, Any] = {}
        for name, child in sorted(node.children.items(), key=lambda pair: repr(pair[0])):
            if child.entry is not Entry.TENSOR:
                room[name] = None
            elif is_torch_tensor(live.get(name)):
                room[name] = live[name]
            else:
                room[name] = _optimizers.make_room(
                    optimizer, parameter, name, child.code, child.shape
                )
        return self._plan(node, room, True)
