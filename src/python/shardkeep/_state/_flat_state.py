"""Saves and loads a FlatState, whose items are the engine's keys as they stand."""

from __future__ import annotations

import functools
from typing import Any

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error, naming
from shardkeep._paths import LIST, TUPLE, Key, Step, is_step
from shardkeep._state import _notes, _values
from shardkeep._state._claims import Claims
from shardkeep._state._refusals import Refusals
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node
from shardkeep._torch._kinds import Kind, kind_of
from shardkeep._torch._lazy import LateTensors
from shardkeep._torch._tensors import Views
from shardkeep._wrappers import FlatState


def _key_of(name: Any) -> Key:
    """Where a save puts it."""
    is_path = type(name) is tuple and bool(name)
    steps = name if is_path else (name,)
    if not all(map(is_step, steps)):
        reason = f"its key {name!r} is not a str, an int of 64 bits, or a tuple of them"
        raise as_error(UnfitError(reason), ())
    if steps[0] == _notes.ROOT:
        raise Error(ErrorCode.INVALID_ARGUMENT, f"the key {_notes.ROOT!r} is reserved")
    return tuple((LIST, step) if is_path and type(step) is int else step for step in steps)


def _find(stored: Node, key: Key) -> Node:
    """An index stands for that of a list or a tuple, or for an integer key."""
    for step in key:
        if isinstance(step, tuple) and step not in stored.children:
            others: list[Step] = [step[1], (TUPLE, step[1])]
            step = next((other for other in others if other in stored.children), step)
        stored = stored[step]
    return stored


def claims_of(state: FlatState) -> Claims:
    """Each goes only as far as its first index, which may be stored in three ways."""
    keys = []
    for key in map(_key_of, state):
        indices = (at for at, step in enumerate(key) if isinstance(step, tuple))
        keys.append(key[: next(indices, len(key))])
    return Claims(list(dict.fromkeys(keys)), [])


def for_save(state: FlatState, late_tensors: LateTensors | None) -> _core.State:
    """`late_tensors` is for a lazy save."""
    views = Views(writable=False, late_tensors=late_tensors)
    refusals = Refusals()

    def add(key: Key, item: Any) -> None:
        if kind_of(item) is Kind.TENSOR:
            views.add_to_save(key, item, changes_early=False, is_buffer=False)
        else:
            views.state.set(key, _values.encode(item, key, refusals), False)

    for name, item in state.items():
        key = _key_of(name)
        try:
            naming(key, functools.partial(add, key, item))
        except Error as error:
            refusals.add(error)
    refusals.raise_if_any()
    return views.state


def plan_load(state: FlatState, stored: Node, requests: Requests) -> Finish:
    """Asks for each item. The result then puts what was loaded in its place."""
    requests.needs_classes = True
    parts = {}
    for name, item in state.items():
        node = _find(stored, _key_of(name))
        ask = requests.tensor if kind_of(item) is Kind.TENSOR else requests.value
        parts[name] = node.key, naming(node.key, functools.partial(ask, node, item))
    return lambda: state.update({name: naming(*part) for name, part in parts.items()})
