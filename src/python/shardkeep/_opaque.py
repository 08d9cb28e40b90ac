"""Objects of any class as values, with no pickle.

An object is stored as the description that pickle would write, and is made again only if the
caller allows its class.
"""

from __future__ import annotations

import collections
import copyreg
import io
import pathlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardkeep._errors import Error, UnfitError, as_error, name_of
from shardkeep._state import _decode, _standard
from shardkeep._state._types import is_registered, member_of
from shardkeep._torch import _instances
from shardkeep._wrappers import Opaque

_LEAVES = {type(None), bool, int, float, complex, str, bytes, bytearray, io.BytesIO}
_LEAF_CLASSES = (np.ndarray, np.number, np.bool_, pathlib.Path, Opaque)


def _is_leaf(item: Any) -> bool:
    if type(item) in _LEAVES or isinstance(item, _LEAF_CLASSES):
        return True
    if is_registered(type(item)) or _standard.is_whole(item):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor | torch.dtype | torch.device)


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
        return _decode.opaque_global(item.__module__, recipe)
    parts: list[Any] = [*recipe, None, None, None]
    maker, arguments, state, appended, assigned = parts[:5]
    is_new = maker is vars(copyreg)["__newobj__"]
    if is_new:
        maker, *arguments = arguments
    flat = [part for pair in assigned or () for part in pair]
    fields = (maker, tuple(arguments), is_new, state, tuple(appended or ()), tuple(flat))
    return _decode.opaque_object(_describe(fields))


def _describe(item: Any) -> Any:
    if _is_leaf(item):
        return item
    if isinstance(item, collections.defaultdict):
        return _describe(dict(item))
    if name_of(type(item)) == "torch.Size":
        return _describe(tuple(item))
    if isinstance(item, type | types.FunctionType | types.BuiltinFunctionType):
        return _decode.opaque_global(item.__module__, item.__qualname__)
    described = _map_parts(item, _describe)
    return _describe_call(item) if described is NotImplemented else described


def _set_state(item: Any, state: Any) -> None:
    if hasattr(item, "__setstate__"):
        item.__setstate__(state)
        return
    for fields in state if isinstance(state, tuple) else [state]:  # The second is for slots.
        for name, part in (fields or {}).items():
            object.__setattr__(item, name, part)


class _Rebuilder:
    def __init__(self, allowed: Iterable[Any]) -> None:
        self._allowed: dict[str, Any] = {}
        for entry in allowed:
            maker, name = entry if isinstance(entry, tuple) else (entry, name_of(entry))
            self._allowed[name] = maker
        self.refused: set[str] = set()

    def __call__(self, item: Any) -> Any:
        if type(item) is not Opaque:
            rebuilt = _map_parts(item, self)
            return item if rebuilt is NotImplemented else rebuilt
        maker = self._allowed.get(item.name.removeprefix("builtins."))
        if maker is not None and _decode.is_programs(item):
            if item.arguments:
                return member_of(maker, item.arguments[0])
            return _instances.make(maker, self(item.state))
        fields = _decode.fields_of(item)
        if maker is None or (fields and _decode.fields_of(fields[0])):
            self.refused.add(item.name)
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


def _raising_errors(convert: Callable[[Any], Any], item: Any) -> Any:
    try:
        return convert(item)
    except Error:
        raise
    except Exception as cause:
        raise as_error(cause) from cause


def to_opaque(item: Any) -> Any:
    """Returns `item` with an `Opaque` in place of each object of an unknown class.

    Use it for a framework's own objects, whose classes you cannot list before the save, and
    `from_opaque` after the load. Plain containers are copied, and tensors and the instances of
    registered classes are left as they are.
    A `defaultdict` becomes a dict and a `torch.Size` a tuple.

    Raises:
        Error: If pickle could not describe an object either, as with a generator, or if `item`
            contains itself.
    """
    return _raising_errors(_describe, item)


def from_opaque(
    item: Any, allowed: Iterable[Any], on_refused: Callable[[str], object] | None = None
) -> Any:
    """Returns `item` with the object that each `Opaque` describes, where its class is allowed.

    It also takes what `read` and `load` return for the pickles in PyTorch's formats.

    Args:
        item: A loaded value. It is not changed.
        allowed: The classes and functions that may be called, with arguments from the checkpoint.
            Allow only those that are harmless with any arguments. As for
            `torch.serialization.add_safe_globals`, an entry may be a pair of a class and the name
            that it is stored under, such as `(Config, "old.module.Config")`.
        on_refused: Called once with the name of each class or function that is not allowed. Its
            objects stay `Opaque`.

    Raises:
        Error: If an allowed class refuses the stored arguments or state.
    """
    rebuilder = _Rebuilder(allowed)
    rebuilt = _raising_errors(rebuilder, item)
    if on_refused is not None:
        for name in sorted(rebuilder.refused):
            on_refused(name)
    return rebuilt
