"""DCP's two protocols by which a tensor says which boxes of a larger one it holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor

from shardkeep import Error, ErrorCode, Shard, Shards

_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


def _has_methods(tensor: Any) -> bool:
    """Every DTensor has them, but only passes them on to its local tensor or says what we know."""
    if not isinstance(tensor, DTensor):
        return hasattr(tensor, "__create_write_items__")
    has_own = hasattr(tensor._local_tensor, "__create_write_items__")
    return has_own and tensor.device_mesh.get_coordinate() is not None


def has_fields(tensor: Any) -> bool:
    """Whether it is a CheckpointableTensor."""
    return hasattr(tensor, _FIELDS[0]) and all(hasattr(tensor, field) for field in _FIELDS)


def copy_fields(source: Any, target: Any) -> None:
    for field in _FIELDS:
        setattr(target, field, getattr(source, field))


def _shard(name: str, part: Any, whole: Sequence[int], at: Sequence[int], sizes: Any) -> Shard:
    if tuple(part.shape) != tuple(sizes):
        reason = f"its shard at {list(at)} should have {list(sizes)}, but has {list(part.shape)}"
        raise Error(ErrorCode.INVALID_ARGUMENT, f"{name!r}: {reason}", key=name)
    return Shard(part, whole, at)


def _by_fields(name: str, tensor: Any) -> Iterator[Shard]:
    counts = {len(getattr(tensor, field)) for field in _FIELDS[1:]}
    axes = {len(each) for field in _FIELDS[1:] for each in getattr(tensor, field)}
    if (
        len(counts) > 1
        or axes - {tensor.ndim}
        or min(sum(map(list, tensor.local_offsets), [0])) < 0
    ):
        reason = (
            "its global_offsets, local_offsets and local_sizes must each have an entry for every "
            "shard, with a number for every axis that is not negative"
        )
        raise Error(ErrorCode.INVALID_ARGUMENT, f"{name!r}: {reason}", key=name)
    boxes = zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes, strict=True)
    for at, starts, sizes in boxes:
        box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        yield _shard(name, tensor.detach()[box], tensor.global_shape, at, sizes)


def _by_methods(name: str, tensor: Any, is_loading: bool) -> Iterator[Shard]:
    if is_loading:
        chunks = [(chunk, tensor.size()) for chunk in tensor.__create_chunk_list__()]
    else:
        items = tensor.__create_write_items__(name, tensor)
        chunks = [(item.tensor_data.chunk, item.tensor_data.size) for item in items]
    for number, (chunk, whole) in enumerate(chunks):
        if 0 not in chunk.sizes:
            part = tensor.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, number))
            yield _shard(name, part, whole, chunk.offsets, chunk.sizes)


def placed(name: str, item: Any, *, is_loading: bool) -> Any:
    """`item`, as Shards if it follows either protocol."""
    if isinstance(item, torch.Tensor):
        if _has_methods(item):
            return Shards(list(_by_methods(name, item, is_loading)))
        if has_fields(item):
            return Shards(list(_by_fields(name, item)))
    return item
