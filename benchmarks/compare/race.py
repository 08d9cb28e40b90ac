"""Runs contenders in turn on all ranks, and measures them."""

from __future__ import annotations

import ctypes
import gc
import mmap
import random
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from compare.state import page_aligned

Row = dict[str, Any]


def kernel_figure(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[0])


def touch_memory(size: int) -> None:
    """A virtual machine gives back what is free for a while, and is then slow to use it again.

    Small and huge pages come from different free lists, and the contenders use both.
    """
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    with page_aligned(size) as memory:
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def measure(work: Callable[[], object]) -> tuple[float, float, int]:
    """Collective. This rank's seconds, the MiB added to its peak memory, and the bytes it read."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    resident, read = kernel_figure("status", "VmRSS"), kernel_figure("io", "rchar")
    dist.barrier()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    extra = (kernel_figure("status", "VmHWM") - resident) / 1024
    return seconds, extra, kernel_figure("io", "rchar") - read


@dataclass
class Contender:
    name: str
    work: Callable[[], object]
    before: Callable[[], object]
    after: Callable[[], Row]  # Returns any figures of its own.


def race(contenders: list[Contender], rounds: int) -> list[Row]:
    """Collective. Each figure is the worst rank's.

    The order is shuffled in each round. The first warms up, and counts only for memory, so that
    what a library keeps from call to call is seen.
    """
    samples: dict[str, list[list[float]]] = {each.name: [] for each in contenders}
    own: dict[str, Row] = {}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for contender in order.sample(contenders, len(contenders)):
            contender.before()
            sample = torch.tensor(measure(contender.work), dtype=torch.float64)
            own[contender.name] = contender.after()
            dist.all_reduce(sample, dist.ReduceOp.MAX)
            samples[contender.name].append(sample.tolist())
    return [
        {
            "contender": name,
            "seconds": statistics.median(seconds for seconds, _, _ in taken[1:]),
            "rounds": [round(seconds, 4) for seconds, _, _ in taken[1:]],
            "extra_mib": max(extra for _, extra, _ in taken),
            "read_bytes": int(taken[-1][2]),
            **own[name],
        }
        for name, taken in samples.items()
    ]
