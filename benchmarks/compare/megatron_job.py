"""Races Megatron's save_checkpoint and load_checkpoint with and without Shardkeep, on CPUs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from functools import partial

import torch.distributed as dist

from compare.race import Contender, Row, race, touch_memory
from compare.scenarios import Setup, clear, files_in

MODEL = (
    "--num-layers 8 --hidden-size 1024 --ffn-hidden-size 2816 --num-attention-heads 16"
    " --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm"
    " --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights"
    " --vocab-size 32000 --bf16"
)
FAMILIES = {"Shardkeep": "shardkeep", "torch_dist": "dcp", "torch_dist, reshardable": "dcp"}


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Megatron has much to say, through print and through loggers that hold the streams."""
    kept = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with open(os.devnull, "w") as nowhere:
        for stream in kept:
            os.dup2(nowhere.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, descriptor in kept.items():
            stream.flush()
            os.dup2(descriptor, stream.fileno())
            os.close(descriptor)


def races(setup: Setup) -> list[list[Row]]:
    from megatron.training import checkpointing, global_vars
    from megatron_on_cpu import make_trainer

    import shardkeep.megatron

    run = setup.tmpfs / "run"
    trainer = make_trainer(f"{MODEL} {setup.megatron_flags} --save {run} --save-interval 1")
    trainer[1].step()
    config = global_vars.get_run_config()
    save = partial(checkpointing.save_checkpoint, 1, *trainer, 0)
    load = partial(
        checkpointing.load_checkpoint, *trainer, load_dir=str(run), restore_training_state=True
    )
    parameters = [each for chunk in trainer[0] for each in chunk.parameters()]
    size = 14 * sum(each.numel() for each in parameters)  # BF16, with three F32 copies for Adam.

    def before_save(name: str) -> None:
        (shardkeep.megatron.install if name == "Shardkeep" else shardkeep.megatron.uninstall)()
        config.checkpoint = dataclasses.replace(
            config.checkpoint, dist_ckpt_optim_fully_reshardable="reshardable" in name
        )
        clear(setup.tmpfs)
        touch_memory(size * 3 // 2)

    def before_load(name: str) -> None:
        before_save(name)
        save()

    def stored() -> Row:
        dist.barrier()
        return {"stored_bytes": sum(path.stat().st_size for path in files_in(run))}

    names = [name for name, family in FAMILIES.items() if family in setup.families]
    saves = [Contender(name, save, partial(before_save, name), stored) for name in names]
    loads = [Contender(name, load, partial(before_load, name), dict) for name in names]
    facts = {"bytes": size, "tensors": 4 * len(parameters)}
    return [
        [{"scenario": title} | facts | row for row in race(contenders, setup.rounds)]
        for title, contenders in [("Megatron's save", saves), ("Megatron's load", loads)]
    ]


def save_and_load(setup: Setup) -> Iterator[list[Row]]:
    with silenced():
        results = races(setup)
    yield from results
