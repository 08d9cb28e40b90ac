"""What a checkpoint holds, without its data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._paths import Key, dotted, plain_steps
from shardkeep._runtime._calls import PathLike
from shardkeep._state._stored import Entry, tree_of
from shardkeep._torch import _dtypes


@dataclass(frozen=True)
class TensorInfo:
    """A stored tensor.

    Attributes:
        dtype: A `torch.dtype` or, where PyTorch is not installed, a NumPy dtype. One that neither
            has is given by its name, such as "F6_E2M3".
        shape: That of the whole tensor, however it was sharded.
    """

    dtype: Any
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Listing:
    """What `inspect` finds in a checkpoint, in the order of the names.

    A name is the path to an item of the nested state, joined by dots, such as "model.fc.weight".
    If two paths give one name, as `{"a.b": x, "a": {"b": y}}` does, the shorter one has it, and
    the other is named as a tuple: "('a', 'b')".

    Attributes:
        tensors: The dtype and shape of each tensor, by name.
        values: The names of all else: numbers, texts, plain containers and each `PerRank`.
        keys: The path of each tensor and value, by name, such as `("model", "fc.weight")`.
    """

    tensors: dict[str, TensorInfo]
    values: list[str]
    keys: dict[str, tuple[str | int, ...]]


def listing_of(entries: Iterable[tuple[Key, int, str, list[int]]]) -> Listing:
    """From the engine's inventory, without the keys that no caller has named."""
    nodes = [
        node
        for top in tree_of(entries).children.values()
        for node in top.walk()
        if node.entry is not None and not _core.is_note(node.key)
    ]
    listing = Listing({}, [], {})
    for node in sorted(nodes, key=lambda node: (dotted(node.key), len(node.key), repr(node.key))):
        name = repr(node.key) if dotted(node.key) in listing.keys else dotted(node.key)
        listing.keys[name] = plain_steps(node.key)
        if node.entry is Entry.TENSOR:
            listing.tensors[name] = TensorInfo(*_dtypes.dtype_and_shape(node.code, node.shape))
        else:
            listing.values.append(name)
    return listing


def commit_time(path: PathLike) -> float | None:
    """When the Shardkeep checkpoint in the folder `path` was committed, as `time.time` counts.

    It is None if there is none: the folder is absent, has another format, or has a save that has
    not finished. So it tells which folders a run can resume from. It reads no file, and so finds
    no damage. A copy that does not keep the times of files has the time of the copy, and a bucket
    counts whole seconds. It is not collective.
    """
    return _core.commit_time(path)
