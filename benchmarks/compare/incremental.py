"""Incremental saves of a run, beside whole ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist

import shardkeep
from compare import shapes
from compare.race import Contender, Row, race, touch_memory
from compare.scenarios import Setup, clear, labelled
from compare.state import State

LORA_RANK = 16


def with_adapters(gib: float) -> shapes.Shapes:
    """A frozen BF16 model, and LoRA's two matrices, with Adam's moments, for each projection."""
    made = shapes.llama(gib, shapes.WEIGHTS)
    for name, (_, shape) in list(made.items()):
        for kind in shapes.ADAM if ".layers." in name and len(shape) == 2 else ():
            made[f"lora.{kind}.{name}.a"] = (torch.float32, [LORA_RANK, shape[1]])
            made[f"lora.{kind}.{name}.b"] = (torch.float32, [shape[0], LORA_RANK])
    return made


def _steps(title: str, setup: Setup, state: State, trained: list[str]) -> list[Row]:
    """The figure "stored" is what a save writes."""
    written: list[int] = []

    def train() -> None:
        for name in trained:
            state.shards[name].view(torch.int16).add_(1)
        touch_memory(min(len(state.memory) * 3 // 2, 2 << 30))

    def count() -> Row:
        total = torch.tensor(written.pop())
        dist.all_reduce(total)
        return {"stored_bytes": int(total)}

    def contender(name: str, incremental: bool) -> Contender:
        manager = shardkeep.Manager(setup.tmpfs / name, keep=1, incremental=incremental)
        steps = itertools.count()

        def save() -> None:
            written.append(manager.save(next(steps), state.tensors).bytes)

        return Contender(name, save, train, count)

    rows = race([contender("Shardkeep", False), contender("Incremental", True)], setup.rounds)
    clear(setup.tmpfs)
    return labelled(title, state, rows)


def incremental(setup: Setup) -> Iterator[list[Row]]:
    state = State(with_adapters(setup.gib)).randomize()
    adapters = [name for name in state.shards if name.startswith("lora.")]
    share = sum(state.shards[name].nbytes for name in adapters) / len(state.memory)
    yield _steps(f"Step with LoRA, {share:.4f} changed", setup, state, adapters)
    state = State(setup.state()).randomize()
    yield _steps("Step with all changed", setup, state, list(state.shards))
