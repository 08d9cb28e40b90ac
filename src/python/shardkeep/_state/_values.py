"""Python objects in the engine's closed grammar of values.

A type that the grammar lacks becomes a tuple that starts with a tag, which is bytes. Only the
types in this file are ever made from what is stored.
"""

from __future__ import annotations

import collections
import hashlib
import io
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError, as_error, name_of
from shardkeep._paths import Key, index_step, is_step
from shardkeep._torch import _dtypes, _tensors
from shardkeep._torch._kinds import Kind, is_sharded, kind_of, state_of
from shardkeep._wrappers import Opaque

_TAG = b"\0python:"
_AS_THEY_ARE = frozenset({type(None), bool, int, float, bytes})


def _tagged(name: str, *fields: object) -> tuple[object, ...]:
    return (_TAG + name.encode(), *fields)


def _has_tag(items: tuple[object, ...]) -> bool:
    return bool(items) and isinstance(items[0], bytes) and items[0].startswith(_TAG)


def _encode_tensor(item: Any) -> object:
    if is_sharded(item):
        raise UnfitError("a sharded tensor cannot be part of a value, or of a PerRank")
    if isinstance(item, np.ndarray):
        _tensors.check_array(item)
        return _tagged("ndarray", _dtypes.code_of(item.dtype), item.shape, item.tobytes())
    import torch

    _tensors.check_dense(item)
    code, shape = _dtypes.code_of(item.dtype), list(item.shape)
    if code == "F4":
        shape[-1] *= 2
    dense = torch.empty(item.numel(), dtype=item.dtype, device="cpu")
    dense.view(item.shape).copy_(item.detach())
    return _tagged("tensor", code, tuple(shape), dense.view(torch.uint8).numpy().tobytes())


def _encode_leaf(item: Any, key: Key) -> object:
    kind = type(item)
    if kind is str:
        if not item.isascii():
            item.encode(errors="surrogateescape")
        return item
    if kind in (set, frozenset):
        # Sorted, so that equal sets on two ranks are equal values.
        return _tagged(kind.__name__, *sorted((encode(part, key) for part in item), key=repr))
    if kind is collections.deque:
        return _tagged("deque", item.maxlen, *(encode(part, key) for part in item))
    if kind is Opaque:
        return item._stored
    if kind is complex:
        return _tagged("complex", item.real, item.imag)
    if kind is bytearray:
        return _tagged("bytearray", bytes(item))
    if kind is io.BytesIO:  # As pickle describes it, so that it crosses to and from DCP.
        state = (item.getvalue(), item.tell(), None)
        return _tagged("object", _tagged("global", "_io", "BytesIO"), (), True, state, (), ())
    if isinstance(item, pathlib.Path):
        return _tagged("path", str(item))
    if isinstance(item, np.number | np.bool_):
        return _tagged("scalar", _dtypes.code_of(item.dtype), (), item.tobytes())
    torch = sys.modules.get("torch")
    if torch is not None and kind is torch.dtype:
        return _tagged("dtype", _dtypes.code_of(item))
    if torch is not None and kind is torch.device:
        return _tagged("device", str(item))
    raise UnfitError(
        f"a {name_of(kind)} cannot be stored, since nothing is pickled; give it state_dict and "
        "load_state_dict, or store its fields"
    )


def _encode_dict(item: Mapping[Any, Any], key: Key) -> object:
    pairs = {
        encode(name, key): encode(part, (*key, name if is_step(name) else repr(name)))
        for name, part in item.items()
    }
    if type(item) in (collections.OrderedDict, collections.Counter):
        return _tagged(type(item).__name__, pairs)
    return pairs


def encode(item: Any, key: Key) -> object:
    """`key` is where `item` is, for an error to name."""
    if type(item) in _AS_THEY_ARE:
        return item
    try:
        kind = kind_of(item)
        if kind is Kind.DICT:
            return _encode_dict(item, key)
        if kind is Kind.SEQUENCE:
            parts = [encode(part, (*key, index_step(item, i))) for i, part in enumerate(item)]
            if isinstance(item, list):
                return parts
            return _tagged("tuple", *parts) if _has_tag(item) else tuple(parts)
        if kind is Kind.TENSOR:
            return _encode_tensor(item)
        if kind is Kind.PER_RANK:
            raise UnfitError("a PerRank cannot be part of a value, or of another PerRank")
        return _encode_leaf(item, key) if kind is Kind.VALUE else encode(state_of(item), key)
    except (UnfitError, UnicodeError) as cause:
        raise as_error(cause, key) from None


def digest(item: Any, key: Key) -> str:
    """Equal for two items that are stored alike."""
    return hashlib.blake2b(ascii(encode(item, key)).encode(), digest_size=8).hexdigest()


def _tensor(code: str, shape: tuple[int, ...], data: bytes, as_numpy: bool) -> Any:
    return _dtypes.over(np.frombuffer(data, np.uint8).copy(), code, shape, as_numpy)


def _device(name: str) -> Any:
    import torch

    return torch.device(name)


def _bytes_io(data: bytes, position: int, attributes: object) -> io.BytesIO:
    stream = io.BytesIO(data)
    stream.seek(position)
    return stream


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
    return _opaque(b"global", (module, name), _tagged("global", module, name))


def opaque_object(fields: tuple[Any, ...]) -> Opaque:
    """`fields` are as the tag "object" has them, with what makes it first."""
    return _opaque(b"object", fields, _tagged("object", *(encode(field, ()) for field in fields)))


def fields_of(opaque: Opaque) -> tuple[Any, ...]:
    """As they were given to `opaque_object`. A class or a function has none."""
    stored: Any = opaque._stored
    return tuple(map(decode, stored[1:])) if stored[0] == _TAG + b"object" else ()


def describe_tensor(value: Any) -> tuple[str, list[int]] | None:
    """The dtype and the shape, if `value` is an encoded tensor."""
    is_tensor = type(value) is tuple and value[:1] == _tagged("tensor")
    return (value[1], list(value[2])) if is_tensor else None


def is_absent(value: Any) -> bool:
    """Whether it stands for the copy of a rank that did not have the key."""
    return bool(value == _tagged("absent"))


def decode(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {decode(name): decode(part) for name, part in value.items()}
    if kind is list:
        return [decode(part) for part in value]
    if kind is not tuple:
        return value
    parts = tuple(decode(part) for part in value)
    if not _has_tag(value):
        return parts
    name = value[0].removeprefix(_TAG)
    if name == b"object" and getattr(parts[1], "name", None) == "_io.BytesIO":
        return _bytes_io(*parts[4])
    if name in (b"object", b"global", b"cycle"):
        return _opaque(name, parts[1:], value)
    if name not in _MAKERS:
        raise UnfitError(f"a newer Shardkeep stored it as a {name!r}", ErrorCode.UNSUPPORTED)
    return _MAKERS[name](*parts[1:])
