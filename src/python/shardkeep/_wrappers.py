"""What a state says about its parts, where their types do not say it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

# What a load does with each rank's own state. The order is that of LoadOptions::PerRank.
PerRankMode = Literal["own", "own_or_skip", "all", "first"]


@dataclass(eq=False)
class Shard:
    """The box that this rank holds of a larger tensor. A DTensor needs none.

    For example::

        rows = torch.empty(1024, 4096)
        state = {"weight": shardkeep.Shard(rows, (8192, 4096), (rank * 1024, 0))}

    In a save, the boxes of all ranks must cover the whole tensor. Two may be the same box, but
    must not otherwise overlap. A load may ask for any boxes.

    Attributes:
        tensor: The elements of the box: a tensor or a NumPy array, with any strides. In a
            save it may be `Computed`.
        global_shape: The shape of the whole tensor.
        offset: Where the box starts in the whole, on each axis.
        padded: Whether a load accepts a stored tensor with other lengths. What both cover is
            loaded, and the rest is set to zero.
        changes_early: Whether a lazy save captures it before it returns.
    """

    tensor: Any
    global_shape: Sequence[int]
    offset: Sequence[int]
    _: KW_ONLY
    padded: bool = False
    changes_early: bool = False


@dataclass(eq=False)
class Shards:
    """Several boxes that this rank holds of one tensor. It goes wherever a `Shard` does.

    For example::

        gate = shardkeep.Shard(local[:4], (16, 8), (4 * rank, 0))
        up = shardkeep.Shard(local[4:], (16, 8), (8 + 4 * rank, 0))
        state = {"fc1.weight": shardkeep.Shards([gate, up])}

    An optimizer in the same state does not place its moments by these boxes, as it does for a
    parameter that is one `Shard`. Give the moments as Shards too.

    Attributes:
        parts: The boxes, all with one dtype and one global shape. With none, it is as if this rank
            did not have the key.
    """

    parts: Sequence[Shard]


@dataclass(eq=False)
class Computed:
    """The tensor of a `Shard`, which a save makes only while it copies it. A load refuses it.

    So a model can be saved in another form than it has, with room for one such tensor at a time::

        wide = shardkeep.Computed(weight.dequantize, weight.shape, torch.bfloat16, weight.device)
        state = {"weight": shardkeep.Shard(wide, weight.shape, (0, 0))}

    Attributes:
        compute: Returns the PyTorch tensor. It is called on another thread, perhaps several times
            or never, and not after the save's call has returned, even if that is lazy.
        shape: That of the tensor.
        dtype: Its `torch.dtype`.
        device: Where it is computed. The save first waits for the work that is queued there.
    """

    compute: Callable[[], Any]
    shape: Sequence[int]
    dtype: Any
    device: Any = "cpu"


@dataclass(eq=False)
class LocalShard(Shard):
    """A plain tensor that holds the same part of its whole as the DTensor `like` does."""

    like: Any = None


@dataclass(eq=False)
class FlatShard(Shard):
    """A range of a whole that has been flattened into a part of one of FSDP1's flat parameters."""

    start: int = 0
    axes: Sequence[int] = ()  # In the order that they were flattened in, the slowest first.
    flat_parameter: Any = None
    flat_offset: int = 0  # In this rank's shard of that.


class FlatState(dict[Any, Any]):
    """A whole state whose names are stored just as they are, for a framework that has its own.

    For example::

        state = shardkeep.FlatState({"decoder.weight": shard, "rng/0": {"seed": 1, "key": key}})

    Each item is one tensor, if it is a tensor, an array, a DTensor, a `Shard` or `Shards`. Any
    other is one value, even a dict with tensors in it. Those are copied whole, so keep them small.
    The checkpoint has these names and nothing else.

    A name may be a path, such as `("optimizer", "param_groups", 0, "lr")`, which stores the item
    as if it were nested so. An int in a path is saved as an index into a list. In a load it also
    matches an index into a tuple, or an integer key.

    A load matches names exactly, where an ordinary state would look past a "module." prefix. It
    fills the tensors in place and sets the values, for which None will do as a placeholder.
    Inside another state, a FlatState is an ordinary dict.
    """


@dataclass
class PerRank:
    """State that each rank has its own of, such as a generator or a data loader.

    Every rank must have it at the same key. It may hold tensors, but they are copied whole, so it
    is for small things.

    Attributes:
        value: This rank's state. A load sets it, in place where it can.
    """

    value: Any = None


@dataclass(frozen=True)
class Opaque:
    """The description of an object, which a load returns in its place so that no code is run.

    It comes from a pickle in one of PyTorch's formats, or from `to_opaque`. It is saved again as
    it was read, and `from_opaque` makes the object if you allow its class.

    Attributes:
        name: That of its class, or of the function that would make it, such as
            "argparse.Namespace". A class itself has only a name.
        arguments: What the class or function would be called with.
        state: What the object would then be given, which is usually a dict of its attributes.
    """

    name: str = field(compare=False)
    arguments: tuple[Any, ...] = field(compare=False)
    state: Any = field(compare=False)
    _stored: object = field(repr=False)
