"""What a load fills for each leaf of a state dict, and what it then puts in the leaf's place."""

from __future__ import annotations

import collections
import copy
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import BytesStorageMetadata
from torch.distributed.tensor import DTensor

import shardkeep
from shardkeep import Error, ErrorCode, Listing
from shardkeep.dcp import _shards
from shardkeep.dcp._leaves import Leaf


def _default_device() -> Any:
    """That of the default group's backend. It is the host if that is among several."""
    config = dist.get_backend_config() if dist.is_initialized() else "cpu"
    kinds = [pair.partition(":")[0] for pair in config.split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def _with_memory(tensor: Any) -> Any:
    """For one on the meta device."""
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        local = torch.empty_like(tensor.to_local(), device=mesh.device_type)
        return DTensor.from_local(
            local, mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    made = torch.empty_like(tensor, device=_default_device())
    if _shards.has_fields(tensor):
        _shards.copy_fields(tensor, made)
    return made


def _with_new_containers(item: Any) -> Any:
    """Shardkeep fills containers in place, where DCP's callers expect to get new ones."""
    if type(item) in (list, tuple):
        return type(item)(map(_with_new_containers, item))
    if isinstance(item, dict):
        copied = copy.copy(item)
        for key, part in item.items():
            copied[key] = _with_new_containers(part)
        return copied
    return copy.copy(item) if isinstance(item, list | set | collections.deque) else item


def _array_for(array: Any, name: str, listing: Listing | None) -> Any:
    """To DCP an array is a value, which takes the shape that was saved."""
    if listing is None or name not in listing.tensors:
        return np.empty_like(array)
    stored = listing.tensors[name]
    return torch.empty(stored.shape, dtype=stored.dtype).numpy()


class Target:
    """`wanted` is for the engine. Without a `listing`, the leaf is taken to be stored as it is."""

    def __init__(self, name: str, leaf: Leaf, listing: Listing | None = None) -> None:
        self._name, self._leaf, self._tensor = name, leaf, None
        self.path = leaf.path if listing is None else listing.keys.get(name, leaf.path)
        self.wanted: Any = None
        item = leaf.item
        if not isinstance(item, torch.Tensor | np.ndarray | BytesStorageMetadata):
            self.wanted = _with_new_containers(item)
        elif listing is not None and name in listing.keys and name not in listing.tensors:
            pass  # A value takes its place.
        elif isinstance(item, np.ndarray):
            self.wanted = _array_for(item, name, listing)
        elif isinstance(item, torch.Tensor):
            self._tensor = _with_memory(item) if _is_meta(item) else item
            self.wanted = _shards.placed(name, self._tensor, is_loading=True)

    def put(self, loaded: Any) -> None:
        """Takes what the load left in place of `wanted`."""
        item = self._tensor if self._tensor is not None else self._unpickled(loaded)
        if item is not self._leaf.item:
            self._leaf.container[self._leaf.step] = item

    def _unpickled(self, value: Any) -> Any:
        if type(value) in (type(None), bool, int, float, str, bytes):
            return value
        return shardkeep.from_opaque(value, torch.serialization.get_safe_globals(), self._refuse)

    def _refuse(self, class_name: str) -> NoReturn:
        raise Error(
            ErrorCode.UNSUPPORTED,
            f"{self._name!r} has a pickled {class_name}, which is made only if you allow it with "
            "torch.serialization.add_safe_globals; destinations were modified",
            key=self._name,
        )


def _is_meta(tensor: Any) -> bool:
    """A ShardedTensor answers few questions, and has no meta form that DCP loads."""
    return not hasattr(tensor, "local_shards") and bool(tensor.is_meta)
