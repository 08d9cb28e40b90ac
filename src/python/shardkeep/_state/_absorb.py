"""Puts loaded values into the caller's objects, so that other references to those stay good."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from shardkeep._core import ErrorCode
from shardkeep._errors import UnfitError
from shardkeep._paths import integers_as_text
from shardkeep._state._object_states import needs_template
from shardkeep._state._values import is_torch_version
from shardkeep._torch import _dtypes, _instances
from shardkeep._torch._kinds import (
    Kind,
    is_plain,
    is_sharded,
    is_torch_tensor,
    kind_of,
    set_state,
    state_of,
)


def _remake_tuple(old: Any, items: list[Any]) -> Any:
    if len(old) == len(items) and all(a is b for a, b in zip(old, items, strict=True)):
        return old
    if hasattr(old, "_make"):
        return old._make(items) if len(old) == len(items) else tuple(items)
    return type(old)(items)


def copy_containers(item: Any) -> Any:
    """A `state_dict` may hand out the object's own containers. Only the object may change those."""
    kind = kind_of(item)
    if kind is Kind.DICT:
        copied = copy.copy(item) if isinstance(item, dict) else dict(item)
        for name, part in item.items():
            copied[name] = copy_containers(part)
        return copied
    if kind is Kind.SEQUENCE and isinstance(item, tuple):
        return _remake_tuple(item, [copy_containers(part) for part in item])
    if kind is Kind.SEQUENCE:
        copied = copy.copy(item)
        copied[:] = map(copy_containers, item)
        return copied
    if kind is Kind.INSTANCE and type(item) not in _instances.codecs:
        return _instances.fill(copy.copy(item), copy_containers(_instances.contents_of(item)))
    return copy.copy(item) if isinstance(item, set | collections.deque) else item


def _check_casts(own: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """A module's `load_state_dict` casts whatever it is given."""
    for name in own.keys() & stored.keys():
        old, new = own[name], stored[name]
        if not (is_torch_tensor(old) and is_torch_tensor(new)) or old.dtype == new.dtype:
            continue
        is_cast = all(_dtypes.code_of(tensor.dtype) in _dtypes.CAST for tensor in (old, new))
        if is_cast and (new.isfinite() & new.to(old.dtype).isinf()).any():
            raise UnfitError(f"{name!r} has a number too large for {old.dtype}", ErrorCode.MISMATCH)


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) in (int, float, str, bytes) and repr(old) == repr(new))


class Absorber:
    """For one load. An object that stands at two keys is filled once, and then replaced."""

    def __init__(self) -> None:
        self._filled: dict[int, object] = {}

    def refill_dict(self, old: Any, items: dict[Any, Any]) -> Any:
        """`old` with just `items`, if it can be changed."""
        if not isinstance(old, MutableMapping):
            return items
        old = self._claim(old, items)
        if list(old) != list(items):
            for name in list(old):
                del old[name]
        for name, item in items.items():
            if name not in old or old[name] is not item:
                old[name] = item
        return old

    def refill_sequence(self, old: Any, items: list[Any]) -> Any:
        if not isinstance(old, list):
            return _remake_tuple(old, items)
        old = self._claim(old, items)
        old[:] = items
        return old

    def refill_record(self, old: Any, contents: dict[str, Any]) -> Any:
        """`old` with those attributes, or a copy if it is frozen or was filled with others."""
        if _instances.is_frozen(old) or not self._is_first(old):
            own = _instances.contents_of(old)
            if own.keys() == contents.keys() and all(_is_same(own[n], contents[n]) for n in own):
                return old
            old = copy.copy(old)
        return _instances.fill(old, contents)

    def absorb(self, old: Any, new: Any, is_exact: bool | None = None) -> Any:
        """What equals `new`, and is `old` as far as it can be. See `needs_template`."""
        kind = kind_of(old)
        if kind is Kind.TENSOR:
            return self._absorb_tensor(old, new)
        if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
            if needs_template(old, new, is_exact):
                template = state_of(old)
                if kind is Kind.MODULE:
                    _check_casts(template, new)
                new = self.absorb(copy_containers(template), new, is_exact)
            set_state(old, new)
            return old
        if kind is Kind.DICT and isinstance(new, Mapping):
            if type(old) is dict and type(new) is not dict and not old:
                return new  # A mere placeholder for a Counter, say.
            if texts := integers_as_text(old, new):
                new = {number: new[text] for number, text in sorted(texts.items())}
            parts = {name: self.absorb(old.get(name), item, is_exact) for name, item in new.items()}
            return self.refill_dict(old, parts)
        if kind is Kind.SEQUENCE and isinstance(new, list if isinstance(old, list) else tuple):
            pairs = zip([*old, *[None] * len(new)], new, strict=False)
            return self.refill_sequence(old, [self.absorb(a, b, is_exact) for a, b in pairs])
        if kind is Kind.INSTANCE and type(old) is type(new) and type(old) not in _instances.codecs:
            own, stored = _instances.contents_of(old), _instances.contents_of(new)
            parts = {name: self.absorb(own.get(name), stored[name], is_exact) for name in stored}
            return self.refill_record(old, parts)
        if type(new) is str and is_torch_version(old):
            return type(old)(new)
        if type(old) is type(new) is set:
            old = self._claim(old, new)
            old.clear()
            old.update(new)
            return old
        if type(old) is type(new) is collections.deque and old.maxlen == new.maxlen:
            old = self._claim(old, new)
            old.clear()
            old.extend(new)
            return old
        return new

    def _is_first(self, old: object) -> bool:
        is_first = id(old) not in self._filled
        self._filled[id(old)] = old
        return is_first

    def _claim(self, old: Any, items: Any) -> Any:
        """`old`, or a copy of it if it has been filled with something else."""
        if self._is_first(old):
            return old
        is_same = is_plain(items) and is_plain(old) and repr(type(items)(old)) == repr(items)
        return old if is_same else copy.copy(old)

    def _absorb_tensor(self, old: Any, new: Any) -> Any:
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
            fits = (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable
            if not fits or not self._is_first(old):
                return new
            old[...] = new
            return old
        if not is_torch_tensor(old) or not is_torch_tensor(new) or is_sharded(old):
            return new
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not self._is_first(old):
            return new.to(old.device)
        old.detach().copy_(new)
        return old
