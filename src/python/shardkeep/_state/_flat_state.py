"""Saves and loads a FlatState, whose items are the engine's keys as they stand."""

from __future__ import annotations

import functools
from typing import Any

from shardkeep import _core
from shardkeep._errors import Error, naming
from shardkeep._paths import Key
from shardkeep._state import _values
from shardkeep._state._flatten import check_root, check_steps
from shardkeep._state._refusals import Refusals
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node
from shardkeep._torch._kinds import Kind, kind_of
from shardkeep._torch._lazy import LateTensors
from shardkeep._torch._tensors import Views
from shardkeep._wrappers import FlatState


def _check_names(state: FlatState) -> None:
    check_root(state)
    naming((), lambda: check_steps(state))


def for_save(state: FlatState, late_tensors: LateTensors | None) -> _core.State:
    """`late_tensors` is for a lazy save."""
    _check_names(state)
    views = Views(writable=False, late_tensors=late_tensors)
    refusals = Refusals()

    def add(key: Key, item: Any) -> None:
        if kind_of(item) is Kind.TENSOR:
            views.add(key, item)
        else:
            views.state.set(key, _values.encode(item, key, refusals), False)

    for name, item in state.items():
        try:
            naming((name,), functools.partial(add, (name,), item))
        except Error as error:
            refusals.add(error)
    refusals.raise_if_any()
    return views.state


def plan_load(state: FlatState, stored: Node, requests: Requests) -> Finish:
    """Asks for each item. The result then puts what was loaded in its place."""
    _check_names(state)
    requests.needs_classes = True
    parts = {}
    for name, item in state.items():
        ask = requests.tensor if kind_of(item) is Kind.TENSOR else requests.value
        parts[name] = naming((name,), functools.partial(ask, stored[name], item))
    return lambda: state.update({name: naming((name,), part) for name, part in parts.items()})
