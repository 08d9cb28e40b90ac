"""The states of objects that are stored as one value."""

from __future__ import annotations

import collections
import copy
from typing import Any

from shardkeep._torch import _instances
from shardkeep._torch._kinds import (
    Kind,
    is_loader,
    is_plain,
    is_sharded,
    is_torch_tensor,
    kind_of,
    parts_of,
    state_of,
)

_EXACT_CONTAINERS = (dict, list, tuple, collections.OrderedDict, collections.Counter)
# A loader with more than this holds data as well as a position, and that is streamed.
_MOST_LOADER_BYTES = 16 << 20


def _is_on_host(tensor: Any) -> bool:
    return not is_sharded(tensor) and (not is_torch_tensor(tensor) or tensor.is_cpu)


def _inline_bytes(item: Any) -> float:
    kind = kind_of(item)
    if kind is Kind.TENSOR and _is_on_host(item):
        return int(item.nbytes)
    if kind in (Kind.VALUE, Kind.DICT, Kind.SEQUENCE, Kind.INSTANCE):
        return sum(map(_inline_bytes, parts_of(item)))
    return float("inf")


def is_one_value(owner: Any, state: Any) -> bool:
    """Whether the `state` of `owner` is stored as one value, and not as a key for each tensor."""
    return is_plain(state) or (is_loader(owner) and _inline_bytes(state) <= _MOST_LOADER_BYTES)


def with_states(item: Any, is_state: bool = False) -> tuple[Any, bool]:
    """`item` with the state of each object in its place, and whether a load gives back those states
    with the same classes of container, on the same devices. `is_state` says that `item` is itself
    the state of an object."""
    is_exact = True

    def expand(part: Any, in_object: bool) -> Any:
        nonlocal is_exact
        kind = kind_of(part)
        if kind in (Kind.MODULE, Kind.OPTIMIZER, Kind.STATEFUL):
            return expand(state_of(part), True)
        is_exact &= not in_object or _is_exact(part, kind)
        if kind is Kind.DICT:
            items = {name: expand(inner, in_object) for name, inner in part.items()}
            return type(part)(items) if type(part) in _EXACT_CONTAINERS else items
        if kind is Kind.SEQUENCE:
            parts = [expand(inner, in_object) for inner in part]
            return parts if isinstance(part, list) else tuple(parts)
        if kind is Kind.INSTANCE and type(part) not in _instances.codecs:
            return _instances.fill(copy.copy(part), expand(_instances.contents_of(part), in_object))
        return part

    return expand(item, is_state), is_exact


def _is_exact(item: Any, kind: Kind) -> bool:
    if kind in (Kind.DICT, Kind.SEQUENCE):
        return type(item) in _EXACT_CONTAINERS
    return kind is not Kind.TENSOR or _is_on_host(item)


def needs_template(owner: Any, state: Any, is_exact: bool | None) -> bool:
    """Whether a load must ask `owner` for its present state, to fill that with the stored `state`.

    `is_exact` is None if the checkpoint does not say.
    """
    if is_exact is None:
        return not (is_loader(owner) and is_plain(state))
    return not (is_exact and (is_loader(owner) or is_plain(state)))
