"""Matches an optimizer against what is stored, for a load.

A save stores `state.NAME.FIELD`, the settings of each group in `param_groups.INDEX`, and the value
`members.INDEX.NAME` for each parameter, which is False if it has no state and otherwise None.

A `state_dict` that the caller took has no `members`, goes by positions, and has them in its groups.
DCP makes those text, or has names within the model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._paths import LIST, Step, in_order
from shardkeep._state._absorb import copy_containers
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Entry, Node
from shardkeep._state._subclass_plan import check_same_shard
from shardkeep._torch import _dtensor, _optimizers, _subclasses, _torchao
from shardkeep._torch._kinds import is_dtensor, is_torch_tensor
from shardkeep._torch._optimizers import Slot
from shardkeep._wrappers import Shard


def _mismatch(reason: str) -> UnfitError:
    return UnfitError(reason, ErrorCode.MISMATCH)


class OptimizerPlan:
    """`packed` is the optimizer's `state_dict`, and `plan` plans any part of one."""

    def __init__(
        self,
        node: Node,
        optimizer: Any,
        packed: Mapping[Step, Any],
        slots: list[Slot],
        requests: Requests,
        plan: Callable[[Node, Any], Finish],
    ) -> None:
        self._node, self._optimizer, self._packed, self._slots = node, optimizer, packed, slots
        self._requests, self._plan = requests, plan
        self._names_in_model: dict[int, list[str]] = {}
        if any(str(step).startswith("param_groups.") for step in node.children):
            raise UnfitError(
                "it was saved with DCP's flatten_optimizer_state_dict, which is not read into an "
                "optimizer; load what get_optimizer_state_dict gives with that option",
                ErrorCode.UNSUPPORTED,
            )
        self._states = self._by_members() if node["members"].exists else self._by_position()
        self._check_groups(node["param_groups"])
        self._groups = self._plan_groups(node["param_groups"])
        others = in_order(node.children.keys() - {"state", "param_groups", "members"})
        self._others = {
            name: plan(node[name], copy_containers(packed.get(name))) for name in others
        }

    def finish(self) -> None:
        states = {position: state() for position, state in self._states.items()}
        whole = {name: part() for name, part in self._others.items()}
        whole["state"] = {position: state for position, state in states.items() if state}
        whole["param_groups"] = [
            _optimizers.settings_of(group) | {"params": live["params"]}
            for group, live in zip(self._groups(), self._packed["param_groups"], strict=True)
        ]
        _optimizers.install(self._optimizer, whole, self._slots)

    def _by_members(self) -> dict[int, Finish]:
        members = self._node["members"]
        stored = {
            name: index for index, group in members.children.items() for name in group.children
        }
        names = [name for name in stored if isinstance(name, str)]
        if names and all(isinstance(slot.name, int) for slot in self._slots):
            raise _mismatch(
                f"its state is stored by the names of parameters, such as {min(names)!r}; put the "
                "model in the same state, under the key that it was saved with"
            )
        if not names and len(stored) != len(self._slots):
            raise _mismatch(f"it has {len(self._slots)} parameters, but {len(stored)} are stored")
        states: dict[int, Finish] = {}
        for slot in (slot for slot in self._slots if slot.is_here):
            name: Step = slot.position
            if names:
                name = next((alias for alias in slot.aliases if alias in stored), slot.name)
            if stored.get(name, slot.group) != slot.group:
                raise _mismatch(
                    f"the parameter {name!r} is in group {slot.group}, but was in {stored[name]}"
                )
            self._requests.value(members[slot.group][name], None)
            if members[slot.group][name].is_false_here:  # Only other ranks had state for it.
                states[slot.position] = dict
            elif name in stored:
                states[slot.position] = self._plan_state(self._node["state"][name], slot)
            else:
                states[slot.position] = functools.partial(self._packed["state"].get, slot.position)
        return states

    def _by_position(self) -> dict[int, Finish]:
        node = self._node["state"]
        positions = {str(slot.position) for slot in self._slots}
        if any(isinstance(step, str) and step not in positions for step in node.children):
            return self._by_names_in_model(node)
        if any(str(step) not in positions for step in node.children):
            raise _mismatch(
                f"it has {len(self._slots)} parameters, but the state of others is stored"
            )
        if node.children or not self._slots:
            steps = {str(step): step for step in node.children}
            return {
                slot.position: self._plan_state(node[steps.get(str(slot.position), -1)], slot)
                for slot in self._slots
            }
        if not node.exists and self._node["param_groups"].exists:  # DCP drops an empty dict.
            return {}
        whole = functools.cache(self._requests.value(node, dict(self._packed["state"])))
        return {
            slot.position: functools.partial(lambda at: whole().get(at), slot.position)
            for slot in self._slots
            if slot.is_here
        }

    def _by_names_in_model(self, node: Node) -> dict[int, Finish]:
        """The slots' names begin with the model's key in the state, which these lack."""
        aliases = [slot.aliases or [str(slot.name)] for slot in self._slots] or [[""]]
        starts = [0] + [i + 1 for i, letter in enumerate(aliases[0][0]) if letter == "."]
        found = {
            start: sum(name[start:] in node.children for names in aliases for name in names)
            for start in starts
        }
        start = max(starts, key=found.__getitem__)
        if not found[start]:
            raise _mismatch(
                f"its state is stored for other parameters, such as {in_order(node.children)[0]!r};"
                " put the model in the same state"
            )
        states = {}
        for slot, names in zip(self._slots, aliases, strict=True):
            within = self._names_in_model[slot.position] = [name[start:] for name in names]
            name = next((name for name in within if name in node.children), within[0])
            states[slot.position] = self._plan_state(node[name], slot)
        return states

    def _plan_state(self, node: Node, slot: Slot) -> Finish:
        live = self._packed["state"].get(slot.position, {})
        if not node.exists or not slot.is_here:
            return dict
        if node.has_differences and self._requests.skips:  # A part of it would be of no use.
            self._requests.pass_over(node)
            return lambda: live
        if not node.children or not isinstance(live, Mapping):
            return self._requests.whole(node)
        self._requests.ask_for_notes()
        parts = {
            name: self._plan_field(node[name], slot, live.get(name))
            for name in in_order(node.children)
        }
        return lambda: {name: part() for name, part in parts.items()}

    def _plan_field(self, node: Node, slot: Slot, live: Any) -> Finish:
        if _subclasses.DESCRIPTION in node.children or any(
            map(_subclasses.is_label, node.children)
        ):
            return self._plan_quantized(node, slot, live)
        if node.entry is not Entry.TENSOR:
            return self._plan(node, None)
        is_made = not is_torch_tensor(live) or _subclasses.is_subclass(_subclasses.unwrapped(live))
        if is_made:
            live = _optimizers.make_room(self._optimizer, slot, node.key[-1], node.code, node.shape)
        filled = self._plan(node, slot.placed(live) if slot.is_like(node.shape) else live)

        def finish() -> Any:
            item = filled()
            if is_made and is_dtensor(item) and node.key in self._requests.notes.local:
                return _dtensor.local_of(item)
            return item.tensor if isinstance(item, Shard) else item

        return finish

    def _plan_quantized(self, node: Node, slot: Slot, live: Any) -> Finish:
        """It is stored as a tensor subclass, or shard by shard because only some were one."""
        name, is_apart = node.key[-1], _subclasses.DESCRIPTION not in node.children
        if is_apart:
            check_same_shard(node, label := _subclasses.label_of(slot.parameter))
            node = node[label]
        is_quantized = _subclasses.DESCRIPTION in node.children
        if not is_torch_tensor(live) or _subclasses.is_subclass(live) != is_quantized:
            stepper = _optimizers.stepper_of(self._optimizer)
            live = _torchao.make_moment(stepper, slot.parameter, name, is_quantized)
        filled = self._plan(node, _subclasses.local_of(live) if is_apart else slot.placed(live))

        def finish() -> Any:
            filled()
            return live

        return finish

    def _plan_groups(self, node: Node) -> Finish:
        settings = [
            copy_containers(_optimizers.settings_of(g)) for g in self._packed["param_groups"]
        ]
        if not node.children:
            return self._requests.value(node, settings)
        parts = [self._plan(node[LIST, index], group) for index, group in enumerate(settings)]
        return lambda: [part() for part in parts]

    def _check_groups(self, node: Node) -> None:
        """For a `state_dict` that the caller or DCP stored, whose groups list their members."""
        if node.preview is not None:
            stored = [group.get("params") for group in node.preview]
        else:
            stored = [node[step]["params"].preview for step in in_order(node.children)]
        if not stored or None in stored:
            return
        sizes = [len(group["params"]) for group in self._packed["param_groups"]]
        if (stored_sizes := list(map(len, stored))) != sizes:
            raise _mismatch(
                f"its groups have {sizes} parameters, but those stored have {stored_sizes}"
            )
        members = list(map(set, stored))
        for slot in self._slots if self._names_in_model else ():
            names = self._names_in_model[slot.position]
            if members[slot.group].isdisjoint(names):
                raise _mismatch(f"the parameter {names[0]!r} is in group {slot.group}, but was not")
