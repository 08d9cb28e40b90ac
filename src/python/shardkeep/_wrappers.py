"""What a state says about its parts, where their types do not say it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

# What a load does with each rank's own state. The order is that of LoadOptions::PerRank.
PerRankMode = Literal["own", "own_or_skip", "all", "first"]


@dataclass(eq=False)
class Shard:
    """The box at `offset` that this rank holds of a tensor of `global_shape`.

    `tensor` is a tensor or a NumPy array. With `padded`, a load accepts a stored tensor with other
    lengths: what both cover is loaded, and the rest is set to zero. With `changes_early`, a lazy
    save captures it before it returns.
    """

    tensor: Any
    global_shape: Sequence[int]
    offset: Sequence[int]
    _: KW_ONLY
    padded: bool = False
    changes_early: bool = False


@dataclass(eq=False)
class LocalShard(Shard):
    """A plain tensor that holds the same part of its whole as the DTensor `like` does."""

    like: Any = None


@dataclass
class PerRank:
    """State that each rank has its own of, such as a generator or a data loader.

    Every rank must have it at the same key. It may hold tensors, but they are copied whole, so it
    is for small things. A load sets `value`, in place where it can.
    """

    value: Any = None


@dataclass(frozen=True)
class Opaque:
    """An object from one of PyTorch's pickles, which is described and never made.

    `name` is that of its class, or of the function that would make it, and `state` usually holds
    its attributes. A class itself has only a name. It is saved again as it was read.
    """

    name: str = field(compare=False)
    arguments: tuple[Any, ...] = field(compare=False)
    state: Any = field(compare=False)
    _stored: object = field(repr=False)
