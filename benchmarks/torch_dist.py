"""Times Megatron's save_checkpoint and load_checkpoint with and without Shardkeep, in one run.

Usage: torch_dist.py FOLDER [--ranks N] [--rounds N] [Megatron's own flags]
It runs on CPUs, so build/release/python and tests/support must be on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import random
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron_on_cpu import make_trainer

from compare.race import measure, touch_memory

MODEL = (
    "--num-layers 8 --hidden-size 1024 --ffn-hidden-size 2816 --num-attention-heads 16"
    " --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm"
    " --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights"
    " --vocab-size 32000 --bf16"
)
CONTENDERS = ["shardkeep", "torch_dist", "torch_dist, reshardable"]


def report(title: str, samples: dict[str, list[tuple[float, float, int]]]) -> None:
    own = torch.tensor([samples[name] for name in CONTENDERS])
    every = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(every, own)
    if dist.get_rank() > 0:
        return
    figures = torch.stack(every)  # By rank, contender, round, and then as `measure` returns.
    times = [statistics.median(row[1:]) for row in figures[..., 0].amax(0).tolist()]
    for index, name in enumerate(CONTENDERS):
        peaks = ", ".join(f"{peak:.0f}" for peak in figures[:, index, :, 1].amax(1).tolist())
        ratio = f"{times[index] / times[0]:.2f}x shardkeep"
        print(f"{title} {name:24} {times[index]:6.2f} s  {ratio}  MiB by rank: {peaks}")


def race(rank: int, ranks: int, folder: Path, rounds: int, flags: str) -> None:
    from megatron.training import checkpointing, global_vars

    import shardkeep.megatron

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    run, shown = folder / "run", os.dup(1)
    for stream in (1, 2):  # Megatron has much to say.
        os.dup2(os.open(folder / f"log-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    trainer = make_trainer(f"{MODEL} {flags} --save {run} --save-interval 1")
    trainer[1].step()
    config = global_vars.get_run_config()
    options = {"load_dir": str(run), "restore_training_state": True}
    saves: dict[str, list[tuple[float, float, int]]] = {name: [] for name in CONTENDERS}
    loads: dict[str, list[tuple[float, float, int]]] = {name: [] for name in CONTENDERS}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(CONTENDERS, len(CONTENDERS)):
            (shardkeep.megatron.install if name == "shardkeep" else shardkeep.megatron.uninstall)()
            config.checkpoint = dataclasses.replace(
                config.checkpoint, dist_ckpt_optim_fully_reshardable="reshardable" in name
            )
            if rank == 0:
                shutil.rmtree(run, ignore_errors=True)
                touch_memory(6 << 30)
            saves[name].append(measure(partial(checkpointing.save_checkpoint, 1, *trainer, 0)))
            loads[name].append(measure(partial(checkpointing.load_checkpoint, *trainer, **options)))
    sys.stdout.flush()
    os.dup2(shown, 1)
    if rank == 0:
        print(f"{sum(file.stat().st_size for file in run.rglob('*')) / 2**30:.2f} GiB")
    report("save", saves)
    report("load", loads)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        arguments = (given.ranks, Path(folder), given.rounds, " ".join(flags))
        torch.multiprocessing.spawn(race, arguments, given.ranks)


if __name__ == "__main__":
    main()
