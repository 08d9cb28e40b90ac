"""Host memory that is loaded in place of a destination which the engine cannot fill itself."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch

import shardkeep
from shardkeep import Error, ErrorCode

ROUND_BYTES = 256 << 20  # How much of it a rank fills at a time, unless one tensor is larger.

_CAST_BY_ENGINE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

Boxes = dict[str, list[shardkeep.Shard]]


def on_host(like: Any, dtype: Any = None) -> Any:
    """It takes up no memory before it is written."""
    return torch.empty(like.shape, dtype=dtype or like.dtype, device="cpu")


def needs_cast(key: str, stored: Any, wanted: Any) -> bool:
    """Whether Megatron would cast it, and the engine does not.

    An optimizer's int16 are the low bits of its weights, so the engine is left to refuse those.
    """
    kinds = {stored, wanted}
    if isinstance(stored, str) or (torch.int16 in kinds and "optimizer." in key):
        return False
    return len(kinds) > 1 and not kinds <= _CAST_BY_ENGINE


def _holds(result: Any, stored: Any) -> bool:
    """A float may be rounded to another, and nothing else may change."""
    if result.is_complex() or (result.is_floating_point() and not stored.is_complex()):
        return True
    keeps_sign = stored.is_complex() or torch.equal(result.float() < 0, stored.float() < 0)
    return bool(keeps_sign and torch.equal(result.to(stored.dtype), stored))


def cast(key: str, stored: Any, destination: Any) -> None:
    result = stored.to(destination.dtype)
    if not _holds(result, stored):
        reason = f"{key!r} is stored as {stored.dtype}, with numbers that no {result.dtype} holds"
        raise Error(ErrorCode.MISMATCH, reason, key=key)
    destination.detach().copy_(result)


class Scratch:
    """`deliver` is given `tensor` once its `boxes` are loaded, and then its memory is freed."""

    def __init__(self, tensor: Any, deliver: Callable[[Any], object]) -> None:
        self.tensor = tensor
        self.boxes: Boxes = collections.defaultdict(list)
        self._deliver = deliver

    def is_covered(self) -> bool:
        size = sum(box.tensor.numel() for boxes in self.boxes.values() for box in boxes)
        return bool(0 < size == self.tensor.numel())

    def deliver(self) -> None:
        with torch.no_grad():
            self._deliver(self.tensor)
        self.tensor.untyped_storage().resize_(0)


def take_round(waiting: collections.deque[Scratch]) -> list[Scratch]:
    taken: list[Scratch] = []
    size = 0
    while waiting and (not taken or size + waiting[0].tensor.nbytes <= ROUND_BYTES):
        size += waiting[0].tensor.nbytes
        taken.append(waiting.popleft())
    return taken


def boxes_of(scratches: Iterable[Scratch]) -> Boxes:
    boxes: Boxes = collections.defaultdict(list)
    for scratch in scratches:
        for key, own in scratch.boxes.items():
            boxes[key] += own
    return boxes


def probe_of(box: shardkeep.Shard) -> shardkeep.Shard:
    """Its first element, in other memory. A load of that finds out whether the tensor fits."""
    element = torch.empty([1] * box.tensor.ndim, dtype=box.tensor.dtype, device="cpu")
    return shardkeep.Shard(element, box.global_shape, box.offset, padded=box.padded)
