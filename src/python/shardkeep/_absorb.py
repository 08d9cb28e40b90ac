"""Puts loaded values into the caller's objects, so that other references to those stay good."""

from __future__ import annotations

import collections
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from shardkeep._kinds import Kind, is_sharded, is_torch_tensor, kind_of, set_state


def refill_dict(old: Any, items: dict[Any, Any]) -> Any:
    """`old` with just `items`, if it can be changed."""
    if not isinstance(old, MutableMapping):
        return items
    if list(old) != list(items):
        for name in list(old):
            del old[name]
    for name, item in items.items():
        if name not in old or old[name] is not item:
            old[name] = item
    return old


def refill_sequence(old: Any, items: list[Any]) -> Any:
    if isinstance(old, list):
        old[:] = items
        return old
    if len(old) == len(items) and all(a is b for a, b in zip(old, items, strict=True)):
        return old
    if hasattr(old, "_make"):
        return old._make(items) if len(old) == len(items) else tuple(items)
    return type(old)(items)


def _absorb_tensor(old: Any, new: Any) -> Any:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return new
        old[...] = new
        return old
    if not is_torch_tensor(old) or not is_torch_tensor(new) or is_sharded(old):
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new.to(old.device)
    old.detach().copy_(new)
    return old


def absorb(old: Any, new: Any) -> Any:
    """What equals `new`, and is `old` as far as it can be."""
    kind = kind_of(old)
    if kind is Kind.TENSOR:
        return _absorb_tensor(old, new)
    if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
        set_state(old, new)
        return old
    if kind is Kind.DICT and isinstance(new, Mapping):
        if type(old) is dict and type(new) is not dict and not old:
            return new  # A mere placeholder for a Counter, say.
        return refill_dict(old, {name: absorb(old.get(name), item) for name, item in new.items()})
    if isinstance(new, list if isinstance(old, list) else tuple) and kind is Kind.SEQUENCE:
        olds = [*old, *[None] * len(new)]
        return refill_sequence(old, [absorb(a, b) for a, b in zip(olds, new, strict=False)])
    if type(old) is type(new) is set:
        old.clear()
        old.update(new)
    elif type(old) is type(new) is collections.deque and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    else:
        return new
    return old
