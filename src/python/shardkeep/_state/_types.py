"""The classes that a load may make instances of. The program names them, never a checkpoint."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, name_of
from shardkeep._torch import _instances
from shardkeep._torch._kinds import Kind, forget_kinds, is_loader, kind_of, parts_of, state_of

_Item = TypeVar("_Item")
_BASIC = (type(None), bool, int, float, str, bytes, dict, list, tuple, np.ndarray)
_registered: dict[str, type] = {}


def register_type(
    cls: type[_Item],
    encode: Callable[[_Item], Any] | None = None,
    decode: Callable[[Any], _Item] | None = None,
) -> None:
    """Lets a state hold instances of `cls`, without pickle. Call it before a save and a load.

    For example::

        shardkeep.register_type(fractions.Fraction, str, fractions.Fraction)

    A load replaces each instance with a new one. The checkpoint has the name of the class, which
    may move to another module. A subclass needs a call of its own.

    A dataclass or an enum needs no functions. It needs no call either, unless the state that you
    load into does not show its class, as when a list of them is still empty.

    Args:
        cls: The class.
        encode: Returns values, tensors or containers of them that stand for an instance. It may be
            called several times in one save, and in a load.
        decode: Returns an instance for what `encode` returned. It is given whatever the checkpoint
            holds, so it must not run that, as `eval` or `pickle.loads` would.
    """
    if not isinstance(cls, type) or cls in _BASIC or name_of(cls) == "torch.Tensor":
        raise Error(ErrorCode.INVALID_ARGUMENT, f"{cls!r} is not a class that can be registered")
    if callable(encode) and callable(decode):
        _instances.codecs[cls] = _instances.Codec(encode, decode)
        forget_kinds()
    elif encode is not None or decode is not None or not _is_described(cls):
        reason = f"{name_of(cls)} needs both functions, encode and decode"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    _registered[name_of(cls)] = cls


def is_registered(kind: type) -> bool:
    return _registered.get(name_of(kind)) is kind


def _is_described(kind: type) -> bool:
    return issubclass(kind, enum.Enum) or _instances.is_record(kind)


def is_called(kind: type, name: str) -> bool:
    """Its module does not count, since a script's classes are in `__main__` only when it is run."""
    return kind.__name__ == name.rpartition(".")[2]


def member_of(kind: Any, member: object) -> enum.Enum:
    """`member` is its name, or the bits of a flag."""
    if issubclass(kind, enum.Flag) and type(member) is int:
        return typing.cast(enum.Enum, kind(member))
    if not issubclass(kind, enum.Enum) or member not in kind.__members__:
        raise UnfitError(f"{name_of(kind)} has no member {member!r}", ErrorCode.MISMATCH)
    return typing.cast(enum.Enum, kind.__members__[member])


def imported_enum(name: str) -> type | None:
    """Its members exist already, so to look one up runs none of the program's code."""
    path = name.split(".")
    for start in range(len(path) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(path[:start]))
        for step in path[start:]:
            found = inspect.getattr_static(found, step, None)
        if issubclass(type(found), enum.EnumMeta):
            runs_code = issubclass(found, enum.Flag) and found._missing_.__module__ != "enum"
            return None if runs_code else typing.cast(type, found)
    return None


def _add_class(kind: Any, found: dict[str, type]) -> None:
    """`kind` may be any annotation. A dataclass brings the classes of its fields."""
    for argument in typing.get_args(kind):
        _add_class(argument, found)
    if typing.get_origin(kind) or not isinstance(kind, type) or name_of(kind) in found:
        return
    if _is_described(kind):
        found[name_of(kind)] = kind
    if dataclasses.is_dataclass(kind):
        hints = {field.name: field.type for field in dataclasses.fields(kind)}
        with contextlib.suppress(Exception):  # Some names are there only for a type checker.
            hints = typing.get_type_hints(kind)
        for hint in hints.values():
            _add_class(hint, found)


def _add_classes_in(item: Any, found: dict[str, type]) -> None:
    kind = kind_of(item)
    parts: Iterable[Any] = parts_of(item)
    if kind is Kind.INSTANCE or isinstance(item, enum.Enum):
        _add_class(type(item), found)
    elif kind is Kind.STATEFUL and not is_loader(item):
        parts = [state_of(item)]
    elif isinstance(item, Mapping):
        parts = [*item, *parts]
    elif isinstance(item, set | frozenset | collections.deque):
        parts = item
    for part in parts:
        _add_classes_in(part, found)


def _choose(name: str, classes: Mapping[str, type]) -> type | None:
    alike = [kind for kind in classes.values() if is_called(kind, name)]
    return classes.get(name) or (alike[0] if len(alike) == 1 else None)


class Classes:
    """Those that are registered, and those that `templates` show.

    The templates are what the program has where something is loaded, and the records around that.
    Unless `is_required`, what is of another class is left as its description.
    """

    def __init__(self, templates: Iterable[Any] = (), is_required: bool = False) -> None:
        self._templates = templates
        self._is_required = is_required

    @functools.cached_property
    def _shown(self) -> dict[str, type]:
        found: dict[str, type] = {}
        for template in self._templates:
            _add_classes_in(template, found)
        return found

    def find(self, name: str) -> type | None:
        """For what Shardkeep has saved."""
        for namespace in _instances.NAMESPACES:
            if name == name_of(namespace):
                return namespace
        kind = imported_enum(name) or self._shown.get(name) or _registered.get(name)
        kind = kind or _choose(name, self._shown) or _choose(name, _registered)
        if kind is None and self._is_required:
            raise UnfitError(
                f"it holds a {name}, and a load makes no class that only the checkpoint names; put "
                "one in its place, or pass the class to shardkeep.register_type",
                ErrorCode.MISMATCH,
            )
        return kind

    def find_pickled(self, name: str) -> type | None:
        """What a pickle describes is made only where the program has such objects."""
        return _choose(name, self._shown) or (imported_enum(name) if self._shown else None)

    def make(self, name: str, contents: Mapping[str, Any], otherwise: Any) -> Any:
        kind = self.find(name)
        return otherwise if kind is None else _instances.make(kind, contents)
