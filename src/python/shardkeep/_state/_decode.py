"""Python objects from the values that `_values` has encoded, or that a pickle describes.

Only the types in this file and in `_standard`, and the program's `Classes`, are ever made.
"""

from __future__ import annotations

import collections
import enum
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._state import _standard
from shardkeep._state._types import Classes, member_of
from shardkeep._state._values import TAG, encode, has_tag, tagged
from shardkeep._torch import _dtypes, _instances
from shardkeep._wrappers import Opaque

_NO_TEMPLATES = Classes()


def _tensor(code: str, shape: tuple[int, ...], data: bytes, as_numpy: bool) -> Any:
    return _dtypes.over(np.frombuffer(data, np.uint8).copy(), code, shape, as_numpy)


def _device(name: str) -> Any:
    import torch

    return torch.device(name)


_MAKERS: dict[bytes, Callable[..., Any]] = {
    b"Counter": collections.Counter,
    b"OrderedDict": collections.OrderedDict,
    b"bytearray": lambda data: bytearray(memoryview(data)),
    b"complex": complex,
    b"deque": lambda maxlen, *parts: collections.deque(parts, maxlen),
    b"device": _device,
    b"dtype": _dtypes.torch_dtype,
    b"frozenset": lambda *parts: frozenset(parts),
    b"ndarray": lambda code, shape, data: _tensor(code, shape, data, as_numpy=True),
    b"path": pathlib.Path,
    b"scalar": lambda code, shape, data: _tensor(code, shape, data, as_numpy=True)[()],
    b"set": lambda *parts: set(parts),
    b"tensor": lambda code, shape, data: _tensor(code, shape, data, as_numpy=False),
    b"tuple": lambda *parts: parts,
}


def _opaque(tag: bytes, fields: tuple[Any, ...], stored: object) -> Opaque:
    if tag == b"object":
        maker, arguments, _, state, *_ = fields
        return Opaque(getattr(maker, "name", str(maker)), arguments, state, stored)
    return Opaque(".".join(fields) if tag == b"global" else "...", (), None, stored)


def opaque_global(module: str, name: str) -> Opaque:
    return _opaque(b"global", (module, name), tagged("global", module, name))


def opaque_object(fields: tuple[Any, ...]) -> Opaque:
    """`fields` are as the tag "object" has them, with what makes it first."""
    return _opaque(b"object", fields, tagged("object", *(encode(field, ()) for field in fields)))


def fields_of(opaque: Opaque) -> tuple[Any, ...]:
    """As they were given to `opaque_object`. A class or a function has none."""
    stored: Any = opaque._stored
    return tuple(map(decode, stored[1:])) if stored[0] == TAG + b"object" else ()


def describe_tensor(value: Any) -> tuple[str, list[int]] | None:
    """The dtype and the shape, if `value` is an encoded tensor."""
    is_tensor = type(value) is tuple and value[:1] == tagged("tensor")
    return (value[1], list(value[2])) if is_tensor else None


def is_absent(value: Any) -> bool:
    """Whether it stands for the copy of a rank that did not have the key."""
    return bool(value == tagged("absent"))


def _made_from_pickle(opaque: Opaque, classes: Classes) -> Any:
    name, arguments, state = opaque.name, opaque.arguments, opaque.state
    if (made := _standard.make(name, arguments, state)) is not NotImplemented:
        return made
    is_by_name = name.endswith(".getattr") and len(arguments) == 2
    kind = classes.find_pickled(getattr(arguments[0], "name", "") if is_by_name else name)
    if kind is None:
        return opaque
    if issubclass(kind, enum.Enum) and is_by_name:
        return member_of(kind, arguments[1])
    if issubclass(kind, enum.Enum) and len(arguments) == 1:
        names = [name for name, each in kind.__members__.items() if each.value == arguments[0]]
        return member_of(kind, names[0] if names else arguments[0])
    contents = None if arguments else _instances.unpickled_contents(kind, state)
    return opaque if contents is None else _instances.make(kind, contents)


def _made_by_program(tag: bytes, fields: tuple[Any, ...], stored: object, classes: Classes) -> Any:
    name = ".".join(fields[:2])
    if tag == b"instance":
        contents = dict(zip(fields[2][::2], fields[2][1::2], strict=True))
        return classes.make(name, contents, Opaque(name, (), contents, stored))
    kind = classes.find(name)
    return Opaque(name, fields[2:], None, stored) if kind is None else member_of(kind, fields[2])


def is_programs(opaque: Opaque) -> bool:
    """Whether it stands for an instance or an enum that was saved as it was."""
    stored: Any = opaque._stored
    return stored[0] in (TAG + b"instance", TAG + b"enum")


def decode(value: Any, classes: Classes = _NO_TEMPLATES) -> Any:
    kind = type(value)
    if kind is dict:
        return {decode(name, classes): decode(part, classes) for name, part in value.items()}
    if kind is list:
        return [decode(part, classes) for part in value]
    if kind is not tuple:
        return value
    parts = tuple(decode(part, classes) for part in value)
    if not has_tag(value):
        return parts
    name = value[0].removeprefix(TAG)
    if name == b"object":
        return _made_from_pickle(_opaque(name, parts[1:], value), classes)
    if name in (b"global", b"cycle"):
        return _opaque(name, parts[1:], value)
    if name in (b"instance", b"enum"):
        return _made_by_program(name, parts[1:], value, classes)
    if name not in _MAKERS:
        raise UnfitError(f"a newer Shardkeep stored it as a {name!r}", ErrorCode.UNSUPPORTED)
    return _MAKERS[name](*parts[1:])
