"""Turns a nested state into the engine's keys, for a save."""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Mapping
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error, name_of, naming
from shardkeep._paths import LIST, Key, Step, in_order, index_step, is_step
from shardkeep._state import _notes, _object_states, _values
from shardkeep._state._refusals import Refusals
from shardkeep._torch import _instances, _optimizers, _partitions, _subclasses, _torchao
from shardkeep._torch._checks import check_gathered
from shardkeep._torch._kinds import (
    Kind,
    counts_own_batches,
    is_dtensor,
    is_generator,
    is_numpy,
    is_plain,
    kind_of,
    may_grow,
    state_of,
)
from shardkeep._torch._lazy import LateTensors
from shardkeep._torch._modules import ModuleState
from shardkeep._torch._names import is_extra_state
from shardkeep._torch._tensors import Views

# A dict of more plain items than this is data, and is stored as one value.
_MOST_KEYS = 256
# A load takes several of Python's thousand frames for each.
_MOST_STEPS = 100


class _Role(enum.Enum):
    ORDINARY = enum.auto()
    CHANGES_EARLY = enum.auto()  # Before the optimizer's step, so a lazy save captures it at once.
    BUFFER = enum.auto()  # As that, and any rank's copy will do for another.


def check_root(state: object) -> None:
    if (
        kind_of(state) in (Kind.TENSOR, Kind.PER_RANK, Kind.VALUE)
        or type(state) in _instances.codecs
    ):
        raise Error(
            ErrorCode.INVALID_ARGUMENT,
            f"the state is a {name_of(type(state))}; give it a key by putting it in a dict",
        )
    if isinstance(state, Mapping) and _notes.ROOT in state:
        raise Error(ErrorCode.INVALID_ARGUMENT, f"the key {_notes.ROOT!r} is reserved")


def check_steps(item: Mapping[Any, Any]) -> None:
    for name in item:
        if not is_step(name):
            raise UnfitError(f"its key {name!r} is neither a str nor an int of 64 bits")


def _is_one_value(item: Any, in_object: bool) -> bool:
    """The plain items of the caller's own dicts get a key each, so that a load can ask for one."""
    if isinstance(item, Mapping) and item and not in_object:
        is_special = type(item) in (collections.OrderedDict, collections.Counter)
        if not is_special and len(item) <= _MOST_KEYS and all(map(is_step, item)):
            return False
    return is_plain(item)


class Flattened:
    """All of `root`, as `state`, for a job of `ranks`. `late_tensors` is for a lazy save."""

    def __init__(self, root: object, ranks: int, late_tensors: LateTensors | None) -> None:
        check_root(root)
        self._views = Views(writable=False, late_tensors=late_tensors)
        self._notes = _notes.Notes()
        self._refusals = Refusals()
        self._ranks = ranks
        self._own_steps: dict[Key, list[Step]] = {}
        self._names = _optimizers.ParameterNames()
        self._optimizers: list[tuple[Key, Any]] = []
        self.state = self._views.state
        self._add((), root, in_object=False)
        for key, optimizer in self._optimizers:  # Last, when all parameters have their names.
            try:
                self._add_optimizer(key, optimizer)
            except Exception as cause:
                self._refuse(cause, key)
        self._refusals.raise_if_any()
        self._notes.store(self.state)
        if ranks > 1:
            self.state.set(_notes.OWN_STEPS, self._own_steps, False)
            self.state.mark_as_buffer(_notes.OWN_STEPS)

    def _add(self, key: Key, item: Any, in_object: bool, role: _Role = _Role.ORDINARY) -> None:
        try:
            kind = kind_of(item)
            if len(key) > _MOST_STEPS:
                reason = f"it contains itself, or is nested over {_MOST_STEPS} deep"
                raise UnfitError(reason, ErrorCode.INVALID_ARGUMENT)
            if kind is Kind.TENSOR:
                self._add_tensor(key, item, role)
            elif kind is Kind.PER_RANK:
                self._add_per_rank(key, item.value)
            elif kind is Kind.MODULE:
                self._add_module(key, item)
            elif kind is Kind.OPTIMIZER:
                self._optimizers.append((key, item))
            elif kind is Kind.STATEFUL and is_generator(item):
                self._add_value(key, item, role)
            elif kind is Kind.STATEFUL:
                self._add_object(key, item, role)
            elif kind is Kind.INSTANCE:
                self._add_instance(key, item, in_object, role)
            elif kind is Kind.VALUE or (key and _is_one_value(item, in_object)):
                self._add_value(key, item, role)
            elif kind is Kind.DICT:
                self._add_dict(key, item, in_object, role)
            else:
                self._add_sequence(key, item, in_object, role)
        except Exception as cause:
            self._refuse(cause, key)

    def _refuse(self, cause: Exception, key: Key) -> None:
        error = as_error(cause, key)
        if error is not cause:
            error.__cause__ = cause
        self._refusals.add(error)

    def _add_value(self, key: Key, item: Any, role: _Role) -> None:
        self.state.set(key, _values.encode(item, key, self._refusals), False)
        if role is _Role.BUFFER:
            self.state.mark_as_buffer(key)
        if item is None or kind_of(item) in (Kind.DICT, Kind.SEQUENCE, Kind.INSTANCE):
            self._own_steps[key] = []

    def _add_per_rank(self, key: Key, item: Any) -> None:
        expanded, is_exact = _object_states.with_states(item)
        self.state.set(key, _values.encode(expanded, key, self._refusals), True)
        if not is_plain(item) and kind_of(item) is not Kind.TENSOR:
            self._notes.is_exact[key] = is_exact

    def _add_object(self, key: Key, item: Any, role: _Role) -> None:
        state = state_of(item)
        if counts_own_batches(item):
            self._notes.loaders[key] = self._ranks
        if key and _object_states.is_one_value(item, state):
            self._add_value(key, state, role)
            self._notes.is_exact[key] = _object_states.with_states(state, is_state=True)[1]
        else:
            self._add(key, state, True, role)

    def _add_instance(self, key: Key, item: Any, in_object: bool, role: _Role) -> None:
        contents = _instances.contents_of(item)
        in_object |= _instances.ENCODED in contents
        if key and _is_one_value(contents, in_object):
            self._add_value(key, item, role)
        else:
            self._notes.classes[key] = name_of(type(item))
            self._add_dict(key, contents, in_object, role)

    def _add_tensor(self, key: Key, item: Any, role: _Role) -> None:
        if role is _Role.ORDINARY and self._views.add_ordinary(key, item):
            self._names.add_tensor(item, key)
            return
        self._views.add_to_save(key, item, role is not _Role.ORDINARY, role is _Role.BUFFER)
        if is_numpy(item):
            self._notes.arrays.add(key)
        else:
            self._names.add_tensor(item, key)

    def _add_dict(self, key: Key, item: Mapping[Any, Any], in_object: bool, role: _Role) -> None:
        check_steps(item)
        has_only_values = bool(key) and not in_object and is_plain(item)
        grows_in_object = in_object and may_grow(item)
        if (has_only_values and list(item) != in_order(item)) or (
            grows_in_object and len(item) > 1
        ):
            self._notes.orders[key] = list(item)
        if has_only_values or grows_in_object:
            self._own_steps[key] = list(item)
        for name, part in item.items():
            self._add((*key, name), part, in_object, role)

    def _add_sequence(self, key: Key, item: Any, in_object: bool, role: _Role) -> None:
        steps = [index_step(item, index) for index in range(len(item))]
        if may_grow(item):
            self._own_steps[key] = steps
        for step, part in zip(steps, item, strict=True):
            self._add((*key, step), part, in_object, role)

    def _add_module(self, key: Key, module: Any) -> None:
        state = ModuleState(module)
        roles = {
            state.unwrapped(name): _Role.BUFFER
            for name, _ in module.named_buffers(remove_duplicate=False)
        }
        for name, parameter in state.parameters:
            naming((*key, name), functools.partial(check_gathered, parameter))
            roles[name] = _Role.ORDINARY
            self._names.add(parameter, (*key, name))
        for name, wrapped in state.names.items():
            role = _Role.BUFFER if is_extra_state(name) else roles.get(name, _Role.CHANGES_EARLY)
            self._add((*key, name), state.items[wrapped], True, role)
        self._notes.versions.update(state.versions(key))

    def _add_optimizer(self, key: Key, optimizer: Any) -> None:
        optimizer = _partitions.as_ordinary(optimizer, self._names)
        packed = optimizer.state_dict()
        slots = _optimizers.find_slots(optimizer, packed, self._names)
        if slots is None:
            self._add(key, packed, in_object=True)
            return
        self._note_groups(key, packed["param_groups"], slots)
        stepper = _optimizers.stepper_of(optimizer)
        for slot in (slot for slot in slots if slot.is_here):
            state, member = (
                packed["state"].get(slot.position),
                (*key, "members", slot.group, slot.name),
            )
            self.state.set(member, None if state else False, False)
            self.state.mark_as_buffer(member)
            if state:
                self._add_parameter_state((*key, "state", slot.name), state, slot, stepper)
        for index, group in enumerate(packed["param_groups"]):
            settings = _optimizers.settings_of(group)
            self._add((*key, "param_groups", (LIST, index)), settings, True, _Role.CHANGES_EARLY)
        for name in packed.keys() - {"state", "param_groups"}:
            self._add((*key, name), packed[name], in_object=True)

    def _note_groups(self, key: Key, groups: list[Any], slots: list[_optimizers.Slot]) -> None:
        own_names = [iter(group.get("param_names") or ()) for group in groups]
        for slot in slots:
            own = next(own_names[slot.group], None)
            if isinstance(slot.name, str):
                members = self._notes.groups.setdefault((*key, "members", slot.group), [])
                members.append((slot.name, slot.first_name, own))

    def _add_parameter_state(
        self, key: Key, state: Any, slot: _optimizers.Slot, stepper: Any
    ) -> None:
        if not isinstance(state, Mapping) or is_plain(state):
            self._add(key, state, in_object=True)
            return
        check_steps(state)
        is_sharded = is_dtensor(slot.parameter)
        for name, item in state.items():
            if is_sharded and _torchao.has_mixed_shards(stepper, item):
                own = (*key, name, _subclasses.label_of(item))
                self._add(own, _subclasses.local_of(item), in_object=True)
                continue
            if is_sharded and _optimizers.is_plain_tensor(item) and item.ndim:
                self._notes.local.add((*key, name))
            self._add((*key, name), slot.placed(item), in_object=True)
