"""The tensors of the states that are measured."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

Shapes = dict[str, tuple[torch.dtype, list[int]]]

ADAM = {"model": torch.bfloat16, "exp_avg": torch.float32, "exp_avg_sq": torch.float32}
WEIGHTS = {"model": torch.bfloat16}


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    inner: int
    key_share: float = 1  # Key heads over query heads.
    words: int = 128256

    def shapes(self, kinds: dict[str, torch.dtype]) -> Shapes:
        hidden, keys = self.hidden, round(self.hidden * self.key_share)
        rows = {"q": hidden, "k": keys, "v": keys, "o": hidden}
        rows |= {"gate": self.inner, "up": self.inner}
        layer = {name: [count, hidden] for name, count in rows.items()}
        layer |= {"down": [hidden, self.inner], "norm1": [hidden], "norm2": [hidden]}
        shapes = {"embed": [self.words, hidden], "head": [self.words, hidden], "norm": [hidden]}
        for number in range(self.layers):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        return {
            f"{kind}.{name}": (dtype, shape)
            for kind, dtype in kinds.items()
            for name, shape in shapes.items()
        }


# The checkpointing workloads of MLPerf Storage.
MLPERF = {
    "llama3-8b": Llama(32, 4096, 14336, 8 / 32),
    "llama3-70b": Llama(80, 8192, 28672, 8 / 128),
    "llama3-405b": Llama(126, 16384, 53248, 8 / 128),
    "llama3-1t": Llama(128, 25872, 98304, 32 / 192),
}


def size_of(shapes: Shapes) -> int:
    return sum(math.prod(shape) * dtype.itemsize for dtype, shape in shapes.values())


def llama(gib: float, kinds: dict[str, torch.dtype] = ADAM) -> Shapes:
    """A narrow model, with as many layers as make about `gib`."""
    hidden, inner, words = 1024, 2816, 2 * max(round(16000 * min(gib, 1)), 1)
    rest = gib * 2**30 / sum(dtype.itemsize for dtype in kinds.values()) - 2 * words * hidden
    layers = round(rest / (hidden * (4 * hidden + 3 * inner)))
    return Llama(layers, hidden, inner, words=words).shapes(kinds)


def mlperf(model: str, gib: float) -> Shapes:
    """All tensors, with their rows at full length but only so many as make about `gib`."""
    kinds = {"model": torch.float16}
    kinds |= dict.fromkeys(["master", "exp_avg", "exp_avg_sq"], torch.float32)
    shapes = MLPERF[model].shapes(kinds)
    share = min(gib * 2**30 / size_of(shapes), 1)
    return {
        name: (dtype, [math.ceil(shape[0] * share), *shape[1:]] if len(shape) > 1 else shape)
        for name, (dtype, shape) in shapes.items()
    }


def large(gib: float) -> Shapes:
    """48 matrices. For a `gib` of 2 they have 16 or 22 MiB each, and 0.89 GiB in all."""
    kinds = [(torch.float32, 2048), (torch.bfloat16, 5632)] * 24
    return {
        f"layers.{number}.weight": (dtype, [2 * math.ceil(rows * gib / 4), 2048])
        for number, (dtype, rows) in enumerate(kinds)
    }


def small(count: int) -> Shapes:
    """Tensors of 4 KiB."""
    return {f"experts.{number}.weight": (torch.float32, [32, 32]) for number in range(count)}
