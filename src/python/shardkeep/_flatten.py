"""Turns a nested state into the engine's keys, for a save."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkeep import _notes, _optimizers, _values
from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error, name_of
from shardkeep._kinds import Kind, is_generator, is_plain, kind_of, state_of
from shardkeep._names import Unwrapper
from shardkeep._paths import LIST, Key, in_order, index_step, is_step, quoted
from shardkeep._tensors import Views
from shardkeep._wrappers import Shard

# A dict of more plain items than this is data, and is stored as one value.
_MOST_KEYS = 256


def check_root(state: object) -> None:
    if kind_of(state) in (Kind.TENSOR, Kind.PER_RANK, Kind.VALUE):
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
    """All of `root`, as `state`."""

    def __init__(self, root: object) -> None:
        check_root(root)
        self._views = Views(writable=False)
        self._notes = _notes.Notes()
        self._names = _optimizers.ParameterNames()
        self._optimizers: list[tuple[Key, Any]] = []
        self.state = self._views.state
        self._add((), root, in_object=False)
        for key, optimizer in self._optimizers:  # Last, when all parameters have their names.
            try:
                self._add_optimizer(key, optimizer)
            except Exception as cause:
                raise as_error(cause, quoted(key)) from cause
        self._notes.store(self.state)

    def _add(self, key: Key, item: Any, in_object: bool, early: bool = False) -> None:
        try:
            kind = kind_of(item)
            if kind is Kind.TENSOR:
                self._add_tensor(key, item, early)
            elif kind is Kind.PER_RANK:
                self.state.set(key, _values.encode(item.value, key), True)
            elif kind is Kind.MODULE:
                self._add_module(key, item)
            elif kind is Kind.OPTIMIZER:
                self._optimizers.append((key, item))
            elif is_generator(type(item)):  # As a value, it gets a warning if the ranks differ.
                self.state.set(key, _values.encode(item, key), False)
            elif kind is Kind.STATEFUL:
                self._add(key, state_of(item), in_object=True)
            elif kind is Kind.VALUE or (key and _is_one_value(item, in_object)):
                self.state.set(key, _values.encode(item, key), False)
            elif kind is Kind.DICT:
                self._add_dict(key, item, in_object, early)
            else:
                for index, part in enumerate(item):
                    self._add((*key, index_step(item, index)), part, in_object, early)
        except Error:
            raise
        except Exception as cause:
            raise as_error(cause, quoted(key)) from cause

    def _add_tensor(self, key: Key, item: Any, early: bool) -> None:
        self._views.add(key, item, early)
        if isinstance(item.tensor if isinstance(item, Shard) else item, np.ndarray):
            self._notes.arrays.add(key)
        elif getattr(item, "requires_grad", False):
            self._names.add(item, key)

    def _add_dict(self, key: Key, item: Mapping[Any, Any], in_object: bool, early: bool) -> None:
        check_steps(item)
        if key and not in_object and is_plain(item) and list(item) != in_order(item):
            self._notes.orders[key] = list(item)
        for name, part in item.items():
            self._add((*key, name), part, in_object, early)

    def _add_module(self, key: Key, module: Any) -> None:
        tensors = module.state_dict()  # First, since FSDP2 then puts its shards back.
        unwrapped = Unwrapper(module)
        parameters = set()
        for name, parameter in module.named_parameters(remove_duplicate=False):
            parameters.add(unwrapped(name))
            self._names.add(parameter, (*key, unwrapped(name)))
        for name, wrapped in unwrapped.rename(tensors).items():
            # Only parameters are sure to stay as they are until the optimizer's step.
            self._add((*key, name), tensors[wrapped], in_object=True, early=name not in parameters)

    def _add_optimizer(self, key: Key, optimizer: Any) -> None:
        packed = optimizer.state_dict()
        slots = _optimizers.find_slots(optimizer, packed, self._names)
        if slots is None:
            self._add(key, packed, in_object=True)
            return
        for slot in slots:
            self.state.set((*key, "members", slot.group, slot.name), None, False)
            if packed["state"].get(slot.position):
                self._add((*key, "state", slot.name), packed["state"][slot.position], True)
        for index, group in enumerate(packed["param_groups"]):
            settings = _optimizers.settings_of(group)
            self._add((*key, "param_groups", (LIST, index)), settings, True, early=True)
        for name in packed.keys() - {"state", "param_groups"}:
            self._add((*key, name), packed[name], in_object=True)
