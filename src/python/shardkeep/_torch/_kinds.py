"""Tells the parts of a state apart. It never imports PyTorch: without it, nothing is a tensor."""

from __future__ import annotations

import enum
import functools
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from shardkeep._torch import _instances
from shardkeep._wrappers import Opaque, PerRank, Shard, Shards

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(enum.Enum):
    TENSOR = enum.auto()  # Or a NumPy array, a DTensor, a ShardedTensor, a Shard or Shards.
    PER_RANK = enum.auto()
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    STATEFUL = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    INSTANCE = enum.auto()  # Of a dataclass, a namespace or a class with a codec.
    VALUE = enum.auto()


def cached(function: Function) -> Function:
    """A cache that keeps the signature. With `lru_cache`, mypy refuses a class as unhashable."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


@cached  # A class cannot be made before its bases are imported.
def derives(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def is_torch_tensor(item: object) -> bool:
    return derives(type(item), "torch", "Tensor")


def is_dtensor(item: object) -> bool:
    return derives(type(item), "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(item: object) -> bool:
    return derives(type(item), "torch.distributed._shard.sharded_tensor", "ShardedTensorBase")


@cached
def _is_sharded_type(kind: type) -> bool:
    return (
        issubclass(kind, Shard | Shards)
        or derives(kind, "torch.distributed.tensor", "DTensor")
        or derives(kind, "torch.distributed._shard.sharded_tensor", "ShardedTensorBase")
    )


def is_sharded(item: object) -> bool:
    return _is_sharded_type(type(item))


def is_numpy(item: object) -> bool:
    """Whether it is a NumPy array, or boxes of one."""
    if isinstance(item, Shards):
        return any(map(is_numpy, item.parts))
    return isinstance(item.tensor if isinstance(item, Shard) else item, np.ndarray)


@cached
def _kind_of_type(kind: type) -> Kind:
    if kind in _instances.codecs:
        return Kind.INSTANCE
    if issubclass(kind, enum.Enum | Opaque):
        return Kind.VALUE
    if issubclass(kind, Shard | Shards | np.ndarray) or derives(kind, "torch", "Tensor"):
        return Kind.TENSOR
    if issubclass(kind, PerRank):
        return Kind.PER_RANK
    if derives(kind, "torch.nn", "Module"):
        return Kind.MODULE
    if derives(kind, "torch.optim", "Optimizer"):
        return Kind.OPTIMIZER
    if _is_generator_type(kind) or (
        hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    ):
        return Kind.STATEFUL
    if issubclass(kind, Mapping):
        return Kind.DICT
    if issubclass(kind, list | tuple):
        return Kind.SEQUENCE
    return Kind.INSTANCE if _instances.is_record(kind) else Kind.VALUE


def forget_kinds() -> None:
    """For when a class has been given a codec."""
    cast(Any, _kind_of_type).cache_clear()


_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_OBJECTS = (Kind.VALUE, Kind.INSTANCE)
_CONTAINERS = (Kind.DICT, Kind.SEQUENCE, Kind.INSTANCE)


def _has_own_state(item: object) -> bool:
    """A wrapper may pass the two methods on, and a SimpleNamespace may have been given them."""
    methods = (getattr(item, name, None) for name in ("state_dict", "load_state_dict"))
    return is_generator(item) or all(map(callable, methods))


def kind_of(item: object) -> Kind:
    kind: type = type(item)
    if kind in _SCALARS:
        return Kind.VALUE
    found = _kind_of_type(kind)
    if found in _PLAIN_OBJECTS and kind not in _instances.codecs and _has_own_state(item):
        found = Kind.STATEFUL
    # Whether this is a wrapper of its optimizer, or a scheduler, shows in its `state_dict`.
    if found is Kind.STATEFUL and derives(
        type(getattr(item, "optimizer", None)), "torch.optim", "Optimizer"
    ):
        return Kind.OPTIMIZER
    return found


def parts_of(item: Any) -> Iterable[Any]:
    kind = kind_of(item)
    if kind is Kind.DICT:
        return cast("Iterable[Any]", item.values())
    if kind is Kind.INSTANCE:
        return _instances.contents_of(item).values()
    return item if kind is Kind.SEQUENCE else ()


def is_plain(item: object) -> bool:
    """Whether it is only values and containers, all the way down."""
    kind = kind_of(item)
    if kind in _CONTAINERS:
        return all(map(is_plain, parts_of(item)))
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


def counts_own_batches(item: object) -> bool:
    """Whether it is one of torchdata's, whose position is in this rank's share of the data."""
    owner = getattr(getattr(type(item), "state_dict", None), "__module__", None) or ""
    return owner.startswith("torchdata.")


@cached
def _is_generator_type(kind: type) -> bool:
    known = random.Random | np.random.Generator | np.random.RandomState
    return issubclass(kind, known) or derives(kind, "torch", "Generator")


def is_generator(item: object) -> bool:
    """The two modules stand for their global generators."""
    return _is_generator_type(type(item)) or item is random or item is np.random


def state_of(item: Any) -> Any:
    """The `state_dict` of an object, or the state of a random generator."""
    if hasattr(item, "state_dict"):
        return item.state_dict()
    if isinstance(item, random.Random) or item is random:
        return item.getstate()
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, np.random.RandomState) or item is np.random:
        return item.get_state(legacy=False)
    return item.get_state()


def set_state(item: Any, state: Any) -> None:
    if hasattr(item, "load_state_dict"):
        item.load_state_dict(state)
    elif isinstance(item, random.Random) or item is random:
        item.setstate(state)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = state
    else:
        item.set_state(state)
