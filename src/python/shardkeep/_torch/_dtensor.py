"""The boxes of its tensor that a DTensor holds on this rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from shardkeep._errors import UnfitError, name_of

# The global indices that a rank has along one axis, in the order of its memory.
Runs = list[range]


class Box(NamedTuple):
    view: Callable[[Any], Any]  # Of the local tensor.
    offset: list[int]


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    size = -(-sum(map(len, runs)) // count)
    start, kept = index * size, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]


def _split_factor(placement: Any) -> int:
    return int(getattr(placement, "split_factor", 1))


def _runs_along(length: int, cuts: list[tuple[Any, int, int]]) -> Runs:
    """`cuts` has the placement, this rank's index and the size of each mesh axis that cuts."""
    # FSDP2 cuts what later mesh axes have cut already, and says so with a split factor that is the
    # product of their sizes. Where the lengths are uneven, only that order gives its shards.
    order: list[tuple[Any, int, int]] = []
    for cut in reversed(cuts):
        products = [math.prod(count for _, _, count in order[:n]) for n in range(len(order) + 1)]
        if _split_factor(cut[0]) not in products:
            return _strided_runs(length, cuts)
        order.insert(products.index(_split_factor(cut[0])), cut)
    runs = [range(length)]
    for _, index, count in order:
        runs = _chunk(runs, index, count)
    return runs


def _strided_runs(length: int, cuts: list[tuple[Any, int, int]]) -> Runs:
    """Each cut takes its share of each of so many parts as its split factor says."""
    runs = [range(length)]
    for placement, index, count in cuts:
        parts = _split_factor(placement)
        runs = [run for n in range(parts) for run in _chunk(_chunk(runs, n, parts), index, count)]
    return runs


def _cuts_by_axis(tensor: Any, coordinate: list[int]) -> list[list[tuple[Any, int, int]]]:
    cuts: list[list[tuple[Any, int, int]]] = [[] for _ in tensor.shape]
    for mesh_axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cut = (placement, coordinate[mesh_axis], tensor.device_mesh.size(mesh_axis))
            cuts[placement.dim].append(cut)
    for entry in getattr(tensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            ranks = sorted(entry.mesh_dims)
            cuts[entry.tensor_dim] = [
                cuts[entry.tensor_dim][ranks.index(a)] for a in entry.mesh_dims
            ]
    return cuts


def local_of(tensor: Any) -> Any:
    local = tensor._local_tensor  # `to_local` would be part of the autograd graph.
    return local.trigger_wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def cut_of(tensor: Any) -> Hashable:
    """All that its boxes depend on, while its mesh lives.

    Placements and meshes are slow to compare, and some PyTorch versions take a strided Shard for a
    plain one.
    """
    spec = tensor._spec
    order = getattr(spec, "shard_order", None)
    cut: tuple[object, ...] = (id(spec.mesh), order, tensor.shape, tensor._local_tensor.shape)
    for each in spec.placements:
        cut += type(each), getattr(each, "dim", None), getattr(each, "split_factor", None)
    return cut


def shard_sizes(tensor: Any) -> set[int]:
    """The numbers of elements that the ranks have."""
    sizes = {1}
    for length, cuts in zip(
        tensor.shape, _cuts_by_axis(tensor, [0] * tensor.device_mesh.ndim), strict=True
    ):
        lengths = {length}
        for _, _, count in cuts:
            chunks = [(n, -(-n // count)) for n in lengths if n]
            lengths = {size for _, size in chunks} | {n % size or size for n, size in chunks}
            lengths |= {0 for n, size in chunks if size * (count - 1) >= n}
        sizes = {size * each for size in sizes for each in lengths}
    return sizes


def _slicer(slices: tuple[slice, ...]) -> Callable[[Any], Any]:
    return lambda local: local.detach()[slices]


def boxes_of(tensor: Any) -> list[Box]:
    """An empty view stands for none."""
    for placement in tensor.placements:
        if placement.is_partial():
            raise UnfitError(
                f"it is a DTensor with the placement {placement!r}, so no rank has its elements; "
                "redistribute it to Replicate or Shard first"
            )
        if type(placement).__name__ not in ("Replicate", "Shard", "_StridedShard"):
            raise UnfitError(f"a DTensor's placement {name_of(type(placement))} is unknown")
    local = tensor._local_tensor
    nothing = [Box(lambda local: local.new_empty([0]), [])]
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        if not tensor.shape:
            return []
        return nothing
    axes = [
        _runs_along(length, cuts)
        for length, cuts in zip(tensor.shape, _cuts_by_axis(tensor, coordinate), strict=True)
    ]
    shape = [sum(map(len, runs)) for runs in axes]
    if 0 in shape and local.numel() == 0:
        return nothing
    if shape != list(local.shape):
        raise UnfitError(
            f"a DTensor of shape {list(tensor.shape)} with {tensor.placements} should have "
            f"{shape} here, but has {list(local.shape)}; if the shards are uneven, give "
            "from_local the shape and stride, or use shardkeep.Shard"
        )
    if all(len(runs) == 1 for runs in axes):
        return [Box(lambda local: local, [runs[0].start for runs in axes])]
    placed = [list(zip(itertools.accumulate(map(len, runs)), runs, strict=True)) for runs in axes]
    return [
        Box(
            _slicer(tuple(slice(end - len(run), end) for end, run in box)),
            [run.start for _, run in box],
        )
        for box in itertools.product(*placed)
    ]
