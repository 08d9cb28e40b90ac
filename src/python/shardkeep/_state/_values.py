"""Python objects in the engine's closed grammar of values.

A type that the grammar lacks becomes a tuple that starts with a tag, which is bytes.
"""

from __future__ import annotations

import collections
import enum
import hashlib
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkeep._errors import UnfitError, as_error, name_of
from shardkeep._paths import Key, index_step, is_step
from shardkeep._state import _standard
from shardkeep._state._refusals import Refusals
from shardkeep._torch import _checks, _dtypes, _instances
from shardkeep._torch._kinds import Kind, is_sharded, kind_of, state_of
from shardkeep._wrappers import Opaque

TAG = b"\0python:"
_AS_THEY_ARE = frozenset({type(None), bool, int, float, bytes})


def tagged(name: str, *fields: object) -> tuple[object, ...]:
    return (TAG + name.encode(), *fields)


def has_tag(items: tuple[object, ...]) -> bool:
    return bool(items) and isinstance(items[0], bytes) and items[0].startswith(TAG)


def _encode_tensor(item: Any) -> object:
    if is_sharded(item):
        raise UnfitError("a sharded tensor cannot be part of a value, or of a PerRank")
    if isinstance(item, np.ndarray):
        _checks.check_array(item)
        return tagged("ndarray", _dtypes.code_of(item.dtype), item.shape, item.tobytes())
    import torch

    _checks.check_dense(item)
    code, shape = _dtypes.code_of(item.dtype), list(item.shape)
    if code == "F4":
        shape[-1] *= 2
    dense = torch.empty(item.numel(), dtype=item.dtype, device="cpu")
    dense.view(item.shape).copy_(item.detach())
    return tagged("tensor", code, tuple(shape), dense.view(torch.uint8).numpy().tobytes())


def _class_of(item: object) -> tuple[str, str]:
    return type(item).__module__, type(item).__qualname__


def _encode_leaf(item: Any, key: Key, refusals: Refusals | None) -> object:
    kind = type(item)
    if kind is str:
        if not item.isascii():
            item.encode(errors="surrogateescape")
        return item
    if kind in (set, frozenset):
        # Sorted, so that equal sets on two ranks are equal values.
        return tagged(kind.__name__, *sorted((encode(p, key, refusals) for p in item), key=repr))
    if kind is collections.deque:
        return tagged("deque", item.maxlen, *(encode(part, key, refusals) for part in item))
    if kind is Opaque:
        return item._stored
    if kind is complex:
        return tagged("complex", item.real, item.imag)
    if kind is bytearray:
        return tagged("bytearray", bytes(item))
    if isinstance(item, enum.Enum):
        member = item.value if isinstance(item, enum.Flag) else item.name
        return tagged("enum", *_class_of(item), member)
    if isinstance(item, pathlib.Path):
        return tagged("path", str(item))
    if isinstance(item, np.number | np.bool_):
        return tagged("scalar", _dtypes.code_of(item.dtype), (), item.tobytes())
    torch = sys.modules.get("torch")
    if torch is not None and kind is torch.dtype:
        return tagged("dtype", _dtypes.code_of(item))
    if torch is not None and kind is torch.device:
        return tagged("device", str(item))
    if is_torch_version(item):
        return str(item)
    if call := _standard.describe(item):
        maker, arguments = tagged("global", call.module, call.name), encode(call.arguments, key)
        return tagged("object", maker, arguments, call.is_new, call.state, (), ())
    raise UnfitError(
        f"a {name_of(kind)} cannot be stored, since nothing is pickled; give it state_dict and "
        "load_state_dict, or pass its class to shardkeep.register_type"
    )


def is_torch_version(item: object) -> bool:
    return type(item).__name__ == "TorchVersion" and isinstance(item, str)


def _encode_dict(item: Mapping[Any, Any], key: Key, refusals: Refusals | None) -> object:
    pairs = {
        encode(name, key, refusals): encode(
            part, (*key, name if is_step(name) else repr(name)), refusals
        )
        for name, part in item.items()
    }
    if type(item) in (collections.OrderedDict, collections.Counter):
        return tagged(type(item).__name__, pairs)
    return pairs


def _encode_instance(item: Any, key: Key, refusals: Refusals | None) -> object:
    """Not with a dict, since it may be the key of one."""
    contents = _instances.contents_of(item).items()
    flat = [x for name, part in contents for x in (name, encode(part, (*key, name), refusals))]
    return tagged("instance", *_class_of(item), tuple(flat))


def encode(item: Any, key: Key, refusals: Refusals | None = None) -> object:
    """`key` is where `item` is, for an error to name. With `refusals`, the errors go there."""
    if type(item) in _AS_THEY_ARE:
        return item
    try:
        kind = kind_of(item)
        if kind is Kind.VALUE:
            return _encode_leaf(item, key, refusals)
        if kind is Kind.DICT:
            return _encode_dict(item, key, refusals)
        if kind is Kind.SEQUENCE:
            parts = [encode(p, (*key, index_step(item, i)), refusals) for i, p in enumerate(item)]
            if isinstance(item, list):
                return parts
            return tagged("tuple", *parts) if has_tag(item) else tuple(parts)
        if kind is Kind.TENSOR:
            return _encode_tensor(item)
        if kind is Kind.INSTANCE:
            return _encode_instance(item, key, refusals)
        if kind is Kind.PER_RANK:
            raise UnfitError("a PerRank cannot be part of a value, or of another PerRank")
        return encode(state_of(item), key, refusals)
    except (UnfitError, UnicodeError) as cause:
        if refusals is None:
            raise as_error(cause, key) from None
        refusals.add(as_error(cause, key))
        return None


def digest(item: Any, key: Key) -> str:
    """Equal for two items that are stored alike."""
    return hashlib.blake2b(ascii(encode(item, key)).encode(), digest_size=8).hexdigest()
