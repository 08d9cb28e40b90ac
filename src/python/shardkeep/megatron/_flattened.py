"""Ranges of a flattened tensor, as boxes.

Up to 0.15, a ShardedTensor may hold only a `flattened_range` of its box. torch_dist stores such a
tensor with one more axis, as a grid of boxes that are each flattened. We store its true shape.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.dist_checkpointing import mapping

import shardkeep

_Box = tuple[tuple[int, ...], tuple[int, ...]]  # The offset and the extent.


class RangeBox(mapping.ShardedTensor):  # type: ignore[misc]
    """One of the boxes that make up a range."""


def _boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """The elements `start` to `stop` of `shape`, in row-major order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inner = divmod(start, row)
        if inner == 0 and (rows := (stop - start) // row) > 0:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
            continue
        end = min(row, stop - index * row)
        for offset, extent in _boxes_of(shape[1:], inner, end):
            yield (index, *offset), (1, *extent)
        start = index * row + end


def cut(tensor: Any, flat: Any, first: int, **changes: Any) -> Iterator[RangeBox]:
    """What `flat` holds of a ShardedTensor. It starts at the element `first`, perhaps outside."""
    fields = {field.name: getattr(tensor, field.name) for field in dataclasses.fields(tensor)}
    fields |= {"dtype": flat.dtype, "axis_fragmentations": None, "flattened_range": None} | changes
    start, stop = max(first, 0), min(first + len(flat), math.prod(tensor.local_shape))
    for offset, extent in _boxes_of(tensor.local_shape, start, stop):
        corner = [0] * tensor.prepend_axis_num + list(offset)
        fields["data"] = flat.narrow(0, start - first, math.prod(extent)).view(extent)
        fields["local_shape"] = extent
        fields["global_offset"] = tuple(map(sum, zip(tensor.global_offset, corner, strict=True)))
        yield RangeBox(**fields)
        start += math.prod(extent)


def as_boxes(tensor: Any) -> list[Any]:
    """ShardedTensors with the memory of `tensor`, none of which has a `flattened_range`."""
    if tensor.flattened_range is None or tensor.data is None:
        return [tensor]
    return list(cut(tensor, tensor.data, tensor.flattened_range.start))


def cell_of_grid(box: Any, stored_shape: Sequence[int]) -> list[int] | None:
    """The shape of each flattened box, if `stored_shape` is such a grid for the tensor of `box`."""
    if not isinstance(box, RangeBox) or len(stored_shape) != len(box.global_shape) + 1:
        return None
    *counts, size = stored_shape
    if not counts or not all(stored_shape):
        return None
    cell = [length // count for length, count in zip(box.global_shape, counts, strict=True)]
    if box.allow_shape_mismatch and all(cell[1:]):  # A vocabulary, with other padding.
        cell[0] = size // math.prod(cell[1:])
    shape = [length * count for length, count in zip(cell, counts, strict=True)]
    skipped = int(box.allow_shape_mismatch)
    is_alike = shape[skipped:] == list(box.global_shape[skipped:])
    return cell if is_alike and math.prod(cell) == size else None


def _runs_of(part: Any, start: int, cell: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """The pieces of `part` that are dense both here and in `cell`, each with its start there."""
    if part.is_contiguous() and list(part.shape[1:]) == list(cell[1:]):
        yield part.view(-1), start
    elif part.ndim == 1:
        yield part, start
    else:
        for index, row in enumerate(part):
            yield from _runs_of(row, start + index * math.prod(cell[1:]), cell[1:])


def in_grid(box: Any, stored_shape: Sequence[int], cell: list[int]) -> Iterator[shardkeep.Shard]:
    """`box` as parts of a stored grid. What lies beyond the grid is set to zero."""
    data = box.data.detach().view((1,) * box.prepend_axis_num + tuple(box.local_shape))
    if box.allow_shape_mismatch:
        data.zero_()
    axes = list(zip(box.global_offset, data.shape, cell, stored_shape, strict=False))
    spans = [range(at // n, min(-(-(at + own) // n), count)) for at, own, n, count in axes]
    for place in itertools.product(*spans):
        part, start = data, 0
        for axis, (index, (at, own, n, _)) in enumerate(zip(place, axes, strict=True)):
            low, high = max(at, index * n), min(at + own, (index + 1) * n)
            part, start = part.narrow(axis, low - at, high - low), start * n + low - index * n
        for run, first in _runs_of(part, start, cell):
            yield shardkeep.Shard(run, stored_shape, (*place, first))
