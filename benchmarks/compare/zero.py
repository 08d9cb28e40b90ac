"""Races ckpt-convert, from ZeRO stage 3 to safetensors, against DeepSpeed's zero_to_fp32.py."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from compare import shapes
from compare.conversion import peak_of_ckpt_convert
from compare.race import Contender, Row, race, touch_memory
from compare.scenarios import Setup, clear, files_in, on_one_rank


def save_with_deepspeed(weights: shapes.Shapes, run: Path) -> None:
    rank, ranks = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=rank, RANK=rank, WORLD_SIZE=str(ranks))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    model = torch.nn.ParameterList(torch.rand(shape) for _, shape in weights.values())
    config = {"train_batch_size": ranks, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1}}
    optimizer = torch.optim.Adam(model.parameters())
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(run)


def convert(setup: Setup) -> Iterator[list[Row]]:
    """DeepSpeed's function is called in this process, so its imports are not counted."""
    weights, folder = shapes.llama(setup.gib, {"model": torch.float32}), setup.tmpfs
    run, out, size = folder / "run", folder / "out", shapes.size_of(weights)
    clear(folder)
    save_with_deepspeed(weights, run)
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    peaks = [0.0]

    def cat() -> None:
        with (out / "all").open("wb") as whole:
            subprocess.run(["cat", *run.glob("*/*optim_states.pt")], stdout=whole, check=True)

    def ckpt_convert() -> None:
        peaks.append(peak_of_ckpt_convert(run, out, "--to", "safetensors"))

    def zero_to_fp32() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            convert_zero_checkpoint_to_fp32_state_dict(str(run), str(out), safe_serialization=True)

    def empty_out() -> None:
        out.mkdir(exist_ok=True)
        for file in out.iterdir():
            file.unlink()
        touch_memory(min(size * 5 // 2, 6 << 30))

    def figures(name: str) -> Row:
        stored: Row = {"stored_bytes": sum(path.stat().st_size for path in files_in(out))}
        return stored | {"extra_mib": max(peaks)} if name == "Shardkeep" else stored

    field = {"Plain cat": cat, "Shardkeep": ckpt_convert, "zero_to_fp32.py": zero_to_fp32}
    before = partial(on_one_rank, empty_out)
    contenders = [
        Contender(name, partial(on_one_rank, work), before, partial(figures, name))
        for name, work in field.items()
    ]
    facts = {"scenario": "ZeRO-3 to safetensors", "bytes": size, "tensors": len(weights)}
    yield [facts | row for row in race(contenders, setup.rounds)]
    clear(folder)
