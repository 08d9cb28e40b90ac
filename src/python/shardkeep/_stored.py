"""What a checkpoint holds, as a tree of its keys."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from shardkeep._paths import Key, Step


class Entry(enum.IntEnum):
    TENSOR = 0
    VALUE = 1
    PER_RANK = 2


class Node:
    """One key. Most have an entry or children, and one that is not stored has neither."""

    __slots__ = ("children", "code", "entry", "is_plain", "key", "shape")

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
        """An empty container on one rank gives way to the items that another rank had in it."""
        return self.entry is Entry.VALUE and not self.children

    def __getitem__(self, step: Step) -> Node:
        return self.children.get(step) or Node((*self.key, step))


def tree_of(entries: Iterable[tuple[Key, int, str, list[int]]]) -> Node:
    root, kinds = Node(()), list(Entry)
    for key, kind, code, shape in entries:
        node, entry = root, kinds[kind]
        is_plain = entry is Entry.VALUE
        for step in key:
            node.is_plain &= is_plain
            child = node.children[step] = node[step]
            node = child
        node.is_plain &= is_plain
        node.entry, node.code, node.shape = entry, code, shape
    return root
