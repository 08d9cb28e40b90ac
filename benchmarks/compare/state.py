"""A rank's part of a sharded state."""

from __future__ import annotations

import itertools
import math
import mmap

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from compare.shapes import Shapes


def page_aligned(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def local_shape(shape: list[int], axis: int | None) -> list[int]:
    if axis is None:
        return shape
    step = -(-shape[axis] // dist.get_world_size())
    length = min(max(shape[axis] - step * dist.get_rank(), 0), step)
    return [*shape[:axis], length, *shape[axis + 1 :]]


class State:
    """DTensors that are cut along `axis`, or their last one, and hold zeros. None replicates them.

    Each has its own storage, but all lie in `memory`, so that plain I/O moves the very same bytes.
    """

    def __init__(self, shapes: Shapes, axis: int | None = 0) -> None:
        mesh = DeviceMesh("cpu", list(range(dist.get_world_size())))
        self.axes = {
            name: axis and min(axis, len(shape) - 1) for name, (_, shape) in shapes.items()
        }
        own = {name: local_shape(shape, self.axes[name]) for name, (_, shape) in shapes.items()}
        sizes = [math.prod(own[name]) * dtype.itemsize for name, (dtype, _) in shapes.items()]
        offsets = list(itertools.accumulate((-(-size // 64) * 64 for size in sizes), initial=0))
        self._copies = dist.get_world_size() if axis is None else 1
        self.memory = page_aligned(offsets.pop())
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8).zero_()
        self.shards: dict[str, torch.Tensor] = {}
        self.tensors: dict[str, DTensor] = {}
        for (name, (dtype, shape)), offset in zip(shapes.items(), offsets, strict=True):
            shard = torch.empty(0, dtype=dtype)
            if count := math.prod(own[name]):
                shard = torch.frombuffer(self.memory, dtype=dtype, count=count, offset=offset)
            self.shards[name] = shard.view(own[name])
            self.tensors[name] = DTensor.from_local(
                self.shards[name],
                mesh,
                [Replicate() if axis is None else Shard(self.axes[name])],
                shape=torch.Size(shape),
                stride=(*shape[1:], 1),
            )

    def randomize(self) -> State:
        generator = torch.Generator().manual_seed(dist.get_rank())
        for shard in self.shards.values():
            shard.copy_(torch.empty(shard.shape).normal_(0, 0.02, generator=generator))
        return self

    def digest(self) -> int:
        """Collective. The same for the same elements, however they are cut."""
        slabs = self.bytes.view(torch.int16).split(1 << 18)
        total = torch.tensor(sum(int(slab.sum()) for slab in slabs))
        dist.all_reduce(total)
        return int(total) // self._copies
