"""The few stored values that a load must see before it can say what it wants."""

from __future__ import annotations

from collections.abc import Callable

from shardkeep import _core
from shardkeep._paths import Key, Step
from shardkeep._state import _decode, _notes
from shardkeep._state._stored import Entry, Node, Tree
from shardkeep._wrappers import PerRankMode


def _group_members(optimizer: Node) -> list[Node]:
    """The values that list them, in a `state_dict` that the caller or DCP has stored."""
    if "members" in optimizer.children:
        return []
    groups = optimizer["param_groups"]
    nodes = [groups, *(group["params"] for group in groups.children.values())]
    return [node for node in nodes if node.is_value]


class Preview:
    """Asks for them in `state`, below the top-level keys that `wants`, for a job of `ranks`."""

    def __init__(
        self, root: Tree, wants: Callable[[Step], bool], per_rank: PerRankMode, ranks: int
    ) -> None:
        self.state = _core.State()
        self.is_needed = False  # By any rank, so it does not depend on `wants`.
        self._root = root
        self._values: list[Node] = []
        self._own_copies: list[tuple[Node, Key]] = []
        self._own_steps = root.find(_notes.OWN_STEPS)
        if self._own_steps.copies is not None and (per_rank != "all" or root.saved_ranks == ranks):
            self._ask_for_value(self._own_steps, True)
        for key in root.optimizers:
            for members in _group_members(root.find(key)):
                self._ask_for_value(members, wants(members.key[0]))
        for node in root.copied:
            copies = node.copies
            if copies and copies.entry is Entry.PER_RANK and copies.ranks == ranks:
                self.is_needed = True
                if wants(node.key[0]):
                    self.state.set(copies.key, None, True)
                    self._own_copies.append((node, copies.key))

    def _ask_for_value(self, node: Node, is_wanted: bool) -> None:
        self.is_needed = True
        if is_wanted:
            self.state.set(node.key, None, False)
            self._values.append(node)

    def apply(self) -> None:
        """Once `state` is loaded: makes the tree say what this rank will get."""
        for node in self._values:
            node.preview = _decode.decode(self.state.value(node.key))
        own_steps = self._own_steps.preview or {}
        for key, steps in own_steps.items():
            node = self._root.find(key)
            node.own_steps = steps
            for child in (node[step] for step in steps):
                if child.entry is not None and child.key not in own_steps:
                    child.own_steps = []  # It was a leaf here, whatever it was on other ranks.
        for node, key in self._own_copies:
            own = self.state.value(key)
            node.is_false_here = own is False
            if tensor := _decode.describe_tensor(own):
                node.entry, (node.code, node.shape) = Entry.TENSOR, tensor
            elif not _decode.is_absent(own):
                node.entry = Entry.VALUE
