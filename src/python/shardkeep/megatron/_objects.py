"""Megatron's arguments, enums and other objects as values, with no pickle.

Any object is stored as the description that pickle would write. A load makes it again only if its
class is on the list that `torch.load(weights_only=True)` goes by, or on Megatron's own.
"""

from __future__ import annotations

import collections
import copyreg
import io
import pathlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core import safe_globals

from shardkeep._errors import UnfitError, name_of
from shardkeep._state import _values
from shardkeep._wrappers import Opaque
from shardkeep.megatron._job import logger

_LEAVES = {type(None), bool, int, float, complex, str, bytes, bytearray, io.BytesIO}
_LEAF_CLASSES = (
    *(torch.Tensor, torch.dtype, torch.device),
    *(np.ndarray, np.number, np.bool_),
    *(pathlib.Path, Opaque),
)


def _map_parts(item: Any, change: Callable[[Any], Any]) -> Any:
    """NotImplemented if `item` is no plain container."""
    kind = type(item)
    if kind in (dict, collections.OrderedDict, collections.Counter):
        return kind({change(name): change(part) for name, part in item.items()})
    if kind in (list, tuple, set, frozenset):
        return kind(map(change, item))
    if kind is collections.deque:
        return kind(map(change, item), item.maxlen)
    return NotImplemented


def _describe_call(item: Any) -> Opaque:
    try:
        recipe = item.__reduce_ex__(2)
    except TypeError as cause:
        raise UnfitError(f"a {name_of(type(item))} cannot be stored: {cause}") from None
    if isinstance(recipe, str):
        return _values.opaque_global(item.__module__, recipe)
    parts: list[Any] = [*recipe, None, None, None]
    maker, arguments, state, appended, assigned = parts[:5]
    is_new = maker is vars(copyreg)["__newobj__"]
    if is_new:
        maker, *arguments = arguments
    flat = [part for pair in assigned or () for part in pair]
    fields = (maker, tuple(arguments), is_new, state, tuple(appended or ()), tuple(flat))
    return _values.opaque_object(describe(fields))


def describe(item: Any) -> Any:
    """`item`, with an Opaque for each object that a value cannot hold."""
    if type(item) in _LEAVES or isinstance(item, _LEAF_CLASSES):
        return item
    if isinstance(item, torch.Size | collections.defaultdict):
        return describe(tuple(item) if isinstance(item, tuple) else dict(item))
    if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
        return _values.opaque_global(item.__module__, item.__qualname__)
    described = _map_parts(item, describe)
    return _describe_call(item) if described is NotImplemented else described


def _set_state(item: Any, state: Any) -> None:
    if hasattr(item, "__setstate__"):
        item.__setstate__(state)
        return
    for fields in state if isinstance(state, tuple) else [state]:  # The second is for slots.
        for name, part in (fields or {}).items():
            object.__setattr__(item, name, part)


class Rebuilder:
    """Makes the objects that are allowed. The others stay Opaque, with one warning each."""

    def __init__(self) -> None:
        self._allowed: dict[str, Any] = {}
        for entry in [*safe_globals.SAFE_GLOBALS, *torch.serialization.get_safe_globals()]:
            maker, name = entry if isinstance(entry, tuple) else (entry, name_of(entry))
            self._allowed[name] = maker
        self._refused: set[str] = set()

    def __call__(self, item: Any) -> Any:
        if type(item) is not Opaque:
            rebuilt = _map_parts(item, self)
            return item if rebuilt is NotImplemented else rebuilt
        maker = self._allowed.get(item.name.removeprefix("builtins."))
        fields = _values.fields_of(item)
        if maker is None or (fields and _values.fields_of(fields[0])):
            self._refuse(item.name)
            return item
        return self._make(maker, *self(fields[1:])) if fields else maker

    @staticmethod
    def _make(
        maker: Any, arguments: Any, is_new: bool, state: Any, appended: Any, assigned: Any
    ) -> Any:
        item = maker.__new__(maker, *arguments) if is_new else maker(*arguments)
        for part in appended:
            item.append(part)
        for name, part in zip(assigned[::2], assigned[1::2], strict=True):
            item[name] = part
        if state is not None:
            _set_state(item, state)
        return item

    def _refuse(self, name: str) -> None:
        if name not in self._refused:
            self._refused.add(name)
            logger.warning(
                "%s is left as a shardkeep.Opaque; if you trust it, allow it with "
                "torch.serialization.add_safe_globals",
                name,
            )
