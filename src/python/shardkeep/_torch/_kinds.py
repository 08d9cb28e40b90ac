"""Tells the parts of a state apart. It never imports PyTorch: without it, nothing is a tensor."""

from __future__ import annotations

import enum
import functools
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from shardkeep._wrappers import PerRank, Shard, Shards

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    TENSOR = enum.auto()  # Or a NumPy array, a DTensor, a Shard or Shards.
    PER_RANK = enum.auto()
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    STATEFUL = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    VALUE = enum.auto()


def _cached(function: Function) -> Function:
    """Keeps the signature. That of `lru_cache` has mypy refuse a class as unhashable."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@_cached  # A class cannot be made before its bases are imported.
def _derives(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def is_torch_tensor(item: object) -> bool:
    return _derives(type(item), "torch", "Tensor")


def is_dtensor(item: object) -> bool:
    return _derives(type(item), "torch.distributed.tensor", "DTensor")


def is_sharded(item: object) -> bool:
    return isinstance(item, Shard | Shards) or is_dtensor(item)


def is_numpy(item: object) -> bool:
    """Whether it is a NumPy array, or boxes of one."""
    if isinstance(item, Shards):
        return any(map(is_numpy, item.parts))
    return isinstance(item.tensor if isinstance(item, Shard) else item, np.ndarray)


@_cached
def _kind_of_type(kind: type) -> Kind:
    if issubclass(kind, Shard | Shards | np.ndarray) or _derives(kind, "torch", "Tensor"):
        return Kind.TENSOR
    if issubclass(kind, PerRank):
        return Kind.PER_RANK
    if _derives(kind, "torch.nn", "Module"):
        return Kind.MODULE
    if _derives(kind, "torch.optim", "Optimizer"):
        return Kind.OPTIMIZER
    if is_generator(kind) or (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return Kind.STATEFUL
    if issubclass(kind, Mapping):
        return Kind.DICT
    return Kind.SEQUENCE if issubclass(kind, list | tuple) else Kind.VALUE


_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def kind_of(item: object) -> Kind:
    kind: type = type(item)
    if kind in _SCALARS:
        return Kind.VALUE
    found = _kind_of_type(kind)
    # A wrapper may pass the two methods on, and a SimpleNamespace may have been given them.
    if found is Kind.VALUE and hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        found = Kind.STATEFUL
    # Whether this is a wrapper of its optimizer, or a scheduler, shows in its `state_dict`.
    if found is Kind.STATEFUL and _derives(
        type(getattr(item, "optimizer", None)), "torch.optim", "Optimizer"
    ):
        return Kind.OPTIMIZER
    return found


def parts_of(item: Any) -> Iterable[Any]:
    kind = kind_of(item)
    return item.values() if kind is Kind.DICT else item if kind is Kind.SEQUENCE else ()


def is_plain(item: object) -> bool:
    """Whether it is only values and containers, all the way down."""
    kind = kind_of(item)
    if kind in (Kind.DICT, Kind.SEQUENCE):
        return all(is_plain(part) for part in parts_of(item))
    return kind is Kind.VALUE


def may_grow(item: Any) -> bool:
    """Beside shards or models, what else is stored is another rank's, or is far too large."""
    is_modules_dict = isinstance(item, dict) and hasattr(item, "_metadata")
    if is_modules_dict or is_sharded(item) or kind_of(item) in (Kind.MODULE, Kind.OPTIMIZER):
        return False
    return all(may_grow(part) for part in parts_of(item))


def is_loader(item: object) -> bool:
    """Whether an object's state is a position in its data. To ask for that may start it running."""
    return kind_of(item) is Kind.STATEFUL and isinstance(item, Iterable)


def is_generator(kind: type) -> bool:
    known = random.Random | np.random.Generator | np.random.RandomState
    return issubclass(kind, known) or _derives(kind, "torch", "Generator")


def state_of(item: Any) -> Any:
    """The `state_dict` of an object, or the state of a random generator."""
    if hasattr(item, "state_dict"):
        return item.state_dict()
    if isinstance(item, random.Random):
        return item.getstate()
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    return (
        item.get_state(legacy=False)
        if isinstance(item, np.random.RandomState)
        else item.get_state()
    )


def set_state(item: Any, state: Any) -> None:
    if hasattr(item, "load_state_dict"):
        item.load_state_dict(state)
    elif isinstance(item, random.Random):
        item.setstate(state)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = state
    else:
        item.set_state(state)
