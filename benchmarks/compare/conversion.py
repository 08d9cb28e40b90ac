"""Races ckpt-convert, from DCP to safetensors, against DCP's own consolidation and against cat."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

from compare.race import Contender, Row, race, touch_memory
from compare.scenarios import Setup, clear, files_in, labelled, on_one_rank
from compare.state import State


def peak_of_ckpt_convert(*arguments: object) -> float:
    """Runs it, and returns the MiB that it had resident at most."""
    command = ["time", "-f", "%M", "ckpt-convert", *map(str, arguments)]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return int(done.stderr.split()[-1]) / 1024


def file_numbers(state: State, limit: int) -> dict[str, int]:
    """The number of each tensor's file, as ckpt-convert chooses it."""
    files, number, used = {}, 1, 0
    for name, tensor in sorted(state.tensors.items()):
        size = tensor.numel() * tensor.element_size()
        number, used = (number + 1, size) if used + size > limit else (number, used + size)
        files[name] = number
    return files


def conversions(setup: Setup, state: State, folder: Path, limit: int) -> list[Row]:
    """Rank 0 converts alone, into files of at most `limit` bytes."""
    files, out = file_numbers(state, limit), folder / "out/model"
    peaks = [0.0]

    def cat() -> None:
        with (out / "all").open("wb") as whole:
            subprocess.run(["cat", *(folder / "dcp").glob("*.distcp")], stdout=whole, check=True)

    def ckpt_convert() -> None:
        options = ["--to", "safetensors", "--max-file-size", limit]
        peaks.append(peak_of_ckpt_convert(folder / "dcp", out, *options))

    def before() -> None:
        clear(out.parent)
        on_one_rank(out.mkdir)
        touch_memory(min(len(state.memory) * 3 // 2, 2 << 30))

    def figures(family: str) -> Row:
        stored: Row = {"stored_bytes": sum(path.stat().st_size for path in files_in(out))}
        return stored | {"extra_mib": max(peaks)} if family == "shardkeep" else stored

    consolidate = partial(consolidate_safetensors_files, str(folder / "parts"), str(out), files)
    field: list[tuple[str, str, Callable[[], object]]] = [
        ("plain", "Plain cat", cat),
        ("shardkeep", "Shardkeep", ckpt_convert),
        ("dcp", "DCP", partial(consolidate, 1)),
        ("dcp", "DCP, tuned", partial(consolidate, 2)),
    ]
    contenders = [
        Contender(name, partial(on_one_rank, work), before, partial(figures, family))
        for family, name, work in field
        if family in setup.families
    ]
    title = f"Convert to safetensors, {max(files.values())} file(s)"
    return labelled(title, state, race(contenders, setup.rounds))


def convert(setup: Setup) -> Iterator[list[Row]]:
    """DCP consolidates only its own safetensors form, so the state is saved in both."""
    state, folder = State(setup.state()).randomize(), setup.tmpfs
    clear(folder)
    on_one_rank((folder / "out").mkdir)
    dcp.save(state.tensors, checkpoint_id=folder / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "parts"), save_distributed=True)
    dcp.save(state.tensors, storage_writer=writer)
    size = sum(path.stat().st_size for path in files_in(folder / "dcp"))
    for limit in (size, size * 52 // 100):
        yield conversions(setup, state, folder, limit)
    clear(folder)
