"""Times how long saves hold up training: through a hook, by a direct call, and as a framework does.

The benchmarks of the hooks share it. Each runs under torchrun, on CPU ranks.
"""

from __future__ import annotations

import argparse
import gc
import random
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep

STOCK_ROUNDS = 3  # It is many times slower, so its median need not be as sharp.


@dataclass
class Saver:
    """One way to save. Both functions are collective.

    Attributes:
        save: Saves into a folder that does not exist yet, and returns when training could go on.
        wait: Returns when that save has ended.
    """

    save: Callable[[Path], object]
    wait: Callable[[], object] = lambda: None


def direct(state: object) -> Saver:
    """What a hook is measured against: `shardkeep.save_async` of the same model and optimizer."""
    savings: list[shardkeep.Saving] = []
    return Saver(
        lambda folder: savings.append(shardkeep.save_async(state, folder)),
        lambda: savings.pop().wait(),
    )


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--disk", type=Path, default=Path("build/stalls"), help="where to save")
    parser.add_argument("--mib", type=int, default=768, help="of weights and optimizer state")
    parser.add_argument("--rounds", type=int, default=11, help="after one that warms up")
    return parser.parse_args()


def _measure(saver: Saver, folder: Path) -> list[float]:
    """The slowest rank's seconds until `save` returns, and until `wait` does."""
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    saver.save(folder)
    stall = time.perf_counter() - start
    saver.wait()
    seconds = torch.tensor([stall, time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return list(seconds.tolist())


def compare(
    title: str, arguments: argparse.Namespace, *, direct: Saver, hook: Saver, stock: Saver
) -> None:
    """Collective. Runs the first two in shuffled turns, then `stock`, and prints the medians."""
    savers = {"direct": direct, "hook": hook, "stock": stock}
    samples: dict[str, list[list[float]]] = {name: [] for name in savers}
    order = random.Random(0)
    turns = [x for _ in range(arguments.rounds + 1) for x in order.sample(["direct", "hook"], 2)]
    for number, name in enumerate(turns + ["stock"] * (STOCK_ROUNDS + 1)):
        samples[name].append(_measure(savers[name], arguments.disk / f"{name}-{number}"))
    if dist.get_rank() != 0:
        return
    stall, total = (
        {name: statistics.median(each[part] for each in samples[name][1:]) for name in savers}
        for part in (0, 1)
    )
    print(f"{title}: {arguments.mib} MiB on {dist.get_world_size()} ranks")
    for name in savers:
        print(f"  {name:<6}  stall {stall[name]:.3f} s  ended after {total[name]:.3f} s")
    print(f"  stall of the hook / direct: {stall['hook'] / stall['direct']:.2f} (at most 1.10)")
    print(f"  stall of stock / the hook:  {stall['stock'] / stall['hook']:.1f} (at least 3)")
