"""What a checkpoint holds, as a tree of its keys."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._paths import Key, Step
from shardkeep._torch import _dtypes


class Entry(enum.IntEnum):
    TENSOR = 0
    VALUE = 1
    PER_RANK = 2


class Copies(NamedTuple):
    """Where each rank's copy of a key is, if they differed. The key itself has the first rank's."""

    key: Key
    entry: Entry
    ranks: int
    is_buffer: bool  # Whether the first rank's will do for any other.


# By the last step of their key.
_IS_BUFFER: dict[Step, bool] = {_core.rank_copies_step(each): each for each in (False, True)}


class Node:
    """One key. Most have an entry or children, and one that is not stored has neither."""

    # Few nodes have these.
    copies: Copies | None = None
    has_differences = False  # Whether it or a key below it has copies, and is no buffer.
    own_steps: list[Step] | None = None  # See _notes.OWN_STEPS.
    is_false_here = False  # Whether it has copies, and this rank's is False.
    preview: Any = None  # Its value, if planning needs that.

    def __init__(self, key: Key) -> None:
        self.key = key
        self.entry: Entry | None = None
        self.code = ""  # The dtype of a tensor.
        self.shape: list[int] = []
        self.children: dict[Step, Node] = {}
        self.is_plain = True  # Whether only common values are at it and below it.

    @property
    def exists(self) -> bool:
        return self.entry is not None or bool(self.children)

    @property
    def is_value(self) -> bool:
        """Whether it is one value. It may have been one on this rank, and had keys on others."""
        return self.entry is Entry.VALUE and (not self.children or self.own_steps == [])

    @property
    def differs(self) -> bool:
        return self.copies is not None and not self.copies.is_buffer

    @property
    def has_others_steps(self) -> bool:
        return self.own_steps is not None and not self.children.keys() <= set(self.own_steps)

    def has_shape_of(self, tensor: Any) -> bool:
        is_tensor = self.entry is Entry.TENSOR
        return is_tensor and _dtypes.counted_shape(self.code, self.shape) == list(tensor.shape)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def find(self, key: Key) -> Node:
        return functools.reduce(Node.__getitem__, key, self)

    def __getitem__(self, step: Step) -> Node:
        return self.children.get(step) or Node((*self.key, step))


class Tree(Node):
    """The root."""

    def __init__(self) -> None:
        super().__init__(())
        self.copied: list[Node] = []  # The nodes that have copies.
        self.optimizers: set[Key] = set()  # The keys that have "param_groups" below them.

    @property
    def saved_ranks(self) -> int | None:
        """It is known only if something differed between them."""
        return next((node.copies.ranks for node in self.copied if node.copies), None)


def tree_of(entries: Iterable[tuple[Key, int, str, list[int]]]) -> Tree:
    root, kinds = Tree(), list(Entry)
    copies = []
    node: Node
    for key, kind, code, shape in entries:
        node, entry = root, kinds[kind]
        if key[-1] in _IS_BUFFER and len(key) > 1 and shape:
            copies.append(Copies(key, entry, shape[0], _IS_BUFFER[key[-1]]))
            continue
        if "param_groups" in key:
            root.optimizers.add(key[: key.index("param_groups")])
        is_plain = entry is Entry.VALUE
        for step in key[:-1]:
            node.is_plain &= is_plain
            child = node.children[step] = node[step]
            node = child
        node.is_plain &= is_plain
        node = node.children.setdefault(key[-1], Node(key))
        node.is_plain &= is_plain
        node.entry, node.code, node.shape = entry, code, shape
    for each in copies:
        node = root
        for step in each.key[:-1]:
            node.has_differences |= not each.is_buffer
            node = node[step]
        node.has_differences |= not each.is_buffer
        node.copies = each
        root.copied.append(node)
    return root
