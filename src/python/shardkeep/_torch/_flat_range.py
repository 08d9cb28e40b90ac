"""The boxes that make up a range of a flattened tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardkeep._wrappers import FlatShard, Shard


def _boxes(shape: Sequence[int], start: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """Offsets and lengths, in row-major order: the end of a row, whole rows, the start of one."""
    if not shape:
        yield [], []
        return
    row = math.prod(shape[1:])
    while start < end:
        index, within = divmod(start, row)
        rows = 0 if within else (end - start) // row
        stop = start + rows * row if rows else min(end, (index + 1) * row)
        if rows:
            yield [index] + [0] * len(shape[1:]), [rows, *shape[1:]]
        else:
            for offset, lengths in _boxes(shape[1:], within, stop - index * row):
                yield [index, *offset], [1, *lengths]
        start = stop


def boxes_of(flat: FlatShard) -> list[Shard]:
    """They are views of its tensor, and at most two for each axis."""
    memory, shape = flat.tensor.detach(), flat.global_shape
    if list(memory.shape) == list(shape):
        return [Shard(memory, shape, [0] * len(shape))]
    if not memory.numel():
        return [Shard(memory, shape, ())] if shape else []
    back = [flat.axes.index(axis) for axis in range(len(shape))]
    boxes, used = [], 0
    for offset, lengths in _boxes(
        [shape[axis] for axis in flat.axes], flat.start, flat.start + memory.numel()
    ):
        view = memory[used : used + math.prod(lengths)].view(lengths).permute(back)
        boxes.append(Shard(view, shape, [offset[axis] for axis in back]))
        used += view.numel()
    return boxes
