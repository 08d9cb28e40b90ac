"""Races Shardkeep against other checkpoint libraries and plain I/O, on the same data."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import importlib.metadata
import json
import os
import platform
import re
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from compare import conversion, incremental, megatron_job, report, scenarios, shapes, zero
from compare.scenarios import Setup

PACKAGES = {
    "dcp": "torch",
    "safetensors": "safetensors",
    "orbax": "orbax-checkpoint",
    "torch_checkpointing": "torch_checkpointing",
}
FAMILIES = ["plain", "shardkeep", *PACKAGES]
STATES = ["model", "large"]
USUAL = scenarios.ALL | {"convert": conversion.convert, "incremental": incremental.incremental}
# Importing DeepSpeed or Megatron changes PyTorch, so they are raced last, and only on request.
SCENARIOS = USUAL | {"zero": zero.convert, "megatron": megatron_job.save_and_load}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--disk", type=Path, default=Path("/var/tmp"), help="the storage to measure (/var/tmp)")
    add("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder in memory (/dev/shm)")
    add("--gib", type=float, default=2, help="the size of the state (2); growth takes 5 times it")
    add("--states", nargs="+", choices=STATES, default=STATES, help="for saves and loads (both)")
    add("--mlperf", choices=shapes.MLPERF, help="MLPerf Storage's shapes, scaled down to --gib")
    add("--small-tensors", type=int, default=20000, metavar="N", help="of 4 KiB each (20000)")
    add("--ranks", type=int, default=2, help="processes on this host (2)")
    add("--rounds", type=int, default=7, help="after one to warm up (7)")
    add("--scenarios", nargs="+", choices=SCENARIOS, default=USUAL, help="all but the last two")
    add("--megatron-flags", default="", metavar="FLAGS", help="changes to Megatron's model")
    add("--contenders", nargs="+", choices=FAMILIES, help="all, but Orbax only with even shards")
    add("--out", type=Path, default=Path("build/bench"), help="gets .json and .svg (build/bench)")
    given = parser.parse_args()
    if min(given.gib, given.ranks, given.rounds, given.small_tensors) <= 0:
        parser.error("--gib, --small-tensors, --ranks and --rounds must be positive")
    for folder in (given.disk, given.tmpfs, given.out.parent):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    even = not given.mlperf and 2 % given.ranks == 0
    given.contenders = given.contenders or [name for name in FAMILIES if even or name != "orbax"]
    return given


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def run(rank: int, given: argparse.Namespace, setup: Setup, store: Path) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=given.ranks)
    if "orbax" in setup.families:
        from compare.jax_library import join_ranks

        join_ranks()
    # So that what a library imports on first use is not counted as its memory.
    tiny = dataclasses.replace(setup, gib=0.01, mlperf=None, rounds=1, states=["model"])
    next(scenarios.load(tiny))
    gc.freeze()  # Or the collection before each call would go through all of those modules.
    races = []
    for scenario in (SCENARIOS[name] for name in SCENARIOS if name in given.scenarios):
        for rows in filter(None, scenario(setup)):
            report.add_ratios(rows)
            races.append(rows)
            if rank == 0:
                print(report.table(rows, given.ranks), end="\n\n", flush=True)
    if rank == 0:
        packages = [PACKAGES[name] for name in setup.families if name in PACKAGES]
        results = {
            "machine": machine(),
            "ranks": given.ranks,
            "versions": {name: importlib.metadata.version(name) for name in packages},
            "rows": [row for rows in races for row in rows],
        }
        Path(f"{given.out}.json").write_text(json.dumps(results, indent=1) + "\n")
        report.draw(races, f"{given.ranks} ranks on {machine()}.", Path(f"{given.out}.svg"))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    given = parse()
    with (
        tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir=given.disk.resolve()) as disk,
        tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir=given.tmpfs.resolve()) as tmpfs,
        tempfile.TemporaryDirectory() as other,
    ):
        sizes = (given.gib, given.mlperf, given.small_tensors, given.rounds)
        choices = (given.contenders, given.megatron_flags, given.states)
        setup = Setup(Path(disk), Path(tmpfs), *sizes, *choices)
        torch.multiprocessing.start_processes(
            run, (given, setup, Path(other, "store")), given.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
