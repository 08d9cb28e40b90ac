"""Times ckpt-convert from DCP to safetensors beside DCP's own consolidation, in one run.

Usage: convert.py CKPT_CONVERT FOLDER [--gib N] [--rounds N] [--memory SIZE] [--idle-memory]
"""

from __future__ import annotations

import argparse
import ctypes
import math
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from compare.backed_memory import BackedMemory
from compare.shapes import llama

RANKS = 2
PR_SET_THP_DISABLE = 41


def fill_files(gib: float, limit: int) -> dict[str, int]:
    """The number of each tensor's file, as ckpt-convert chooses it."""
    files, number, used = {}, 1, 0
    for name, (dtype, shape) in sorted(llama(gib).items()):
        size = math.prod(shape) * dtype.itemsize
        number, used = (number + 1, size) if used + size > limit else (number, used + size)
        files[name] = number
    return files


def save(rank: int, folder: Path, gib: float, for_consolidation: bool) -> None:
    """DCP consolidates only its own safetensors form, so the state is saved in both."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    shards: dict[tuple[torch.dtype, int, int], torch.Tensor] = {}  # May be reused, to fit any size.
    state = {}
    for name, (dtype, shape) in llama(gib).items():
        local = [shape[0] // RANKS, *shape[1:]]
        kind = (dtype, local[0], local[-1])
        if for_consolidation or kind not in shards:
            shards[kind] = torch.randn(local).to(dtype)
        state[name] = DTensor.from_local(shards[kind], mesh, [Shard(0)], run_check=False)
    dcp.save(state, checkpoint_id=folder / "dcp")
    if for_consolidation:
        writer = dcp.HuggingFaceStorageWriter(str(folder / "parts"), save_distributed=True)
        dcp.save(state, storage_writer=writer)
    dist.destroy_process_group()


def without_huge_pages(work: Callable[[], None]) -> None:
    """The processes that `work` starts inherit the setting."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    work()
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


def race(
    contenders: dict[str, Callable[[], None]], before: Callable[[], None], rounds: int
) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            before()
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(all_times[1:]) for name, all_times in times.items()}
    for name, median in medians.items():
        spread = f"{min(times[name][1:]):.2f} to {max(times[name][1:]):.2f}"
        ratio = median / medians["ckpt-convert"]
        print(f"  {name:32} {median:6.2f} s ({spread})  {ratio:.2f}x ckpt-convert")


def measure(tool: str, folder: Path, gib: float, rounds: int, memory: str, idle: bool) -> None:
    out = folder / "out"
    command = [tool, str(folder / "dcp"), str(out), "--to", "safetensors", "--memory", memory]
    peaks = []

    def convert(*more: str) -> None:
        timed = ["time", "-f", "%M", *command, *more]
        done = subprocess.run(timed, capture_output=True, check=True)
        peaks.append(int(done.stderr.split()[-1]) / 1024)

    def copy() -> None:
        with (out / "all").open("wb") as whole:
            subprocess.run(["cat", *(folder / "dcp").glob("*.distcp")], stdout=whole, check=True)

    torch.multiprocessing.spawn(save, (folder, gib, rounds > 0), RANKS)
    size = sum(file.stat().st_size for file in (folder / "dcp").iterdir())
    print(f"{size / 2**30:.2f} GiB in {len(llama(gib))} tensors, PyTorch {torch.__version__}")
    backed = BackedMemory(size * 5 // 4) if rounds > 0 and not idle else None

    def before() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        if backed is not None:
            backed.renew()

    for limit in [size, size * 52 // 100] if rounds > 0 else []:
        files = fill_files(gib, limit)
        print(f"into {max(files.values())} files:")
        contenders: dict[str, Callable[[], None]] = {"cat into one file": copy}
        contenders["ckpt-convert"] = partial(convert, "--max-file-size", str(limit))
        contenders["The same, no huge pages"] = partial(
            without_huge_pages, contenders["ckpt-convert"]
        )
        for threads in [1, RANKS]:
            contenders[f"DCP's consolidation, {threads} threads"] = partial(
                consolidate_safetensors_files, str(folder / "parts"), str(out), files, threads
            )
        race(contenders, before, rounds)
    if rounds == 0:
        convert()
    print(f"peak memory of ckpt-convert with --memory {memory}: {max(peaks):.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool")
    parser.add_argument("folder")
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="0 measures only the memory")
    parser.add_argument("--memory", default="256MiB")
    parser.add_argument("--idle-memory", action="store_true", help="leave free memory untouched")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        measure(given.tool, Path(folder), given.gib, given.rounds, given.memory, given.idle_memory)


if __name__ == "__main__":
    main()
