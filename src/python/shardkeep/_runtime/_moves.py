"""Shows a load's planner the checkpoint as if it had been stored under the keys of the state."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from shardkeep import _core
from shardkeep._paths import Key, Step
from shardkeep._runtime._nesting import Nesting, may_be_nested_otherwise
from shardkeep._runtime._rename import Renames, rename_keys
from shardkeep._state import _notes
from shardkeep._state._stored import Node, Tree, tree_of

Entries = list[tuple[Key, int, str, list[int]]]


def _new_keys(state: object, stored: Tree, renames: Renames | None) -> dict[Key, Key]:
    """Of every tensor and value, or of none."""
    if not renames and not may_be_nested_otherwise(state, stored):
        return {}
    nodes = (node for node in stored.walk() if node.entry is not None)
    keys = rename_keys((node.key for node in nodes if not _core.is_note(node.key)), renames or {})
    nesting = Nesting(state, stored)
    return {old: nesting.place(new, is_renamed=new != old) for old, new in keys.items()}


def _with_containers(leaves: dict[Key, Key]) -> dict[Key, Key]:
    """A container moves if all that it holds goes to one other."""
    targets: defaultdict[Key, set[Key | None]] = defaultdict(set)
    for old, new in leaves.items():
        is_parallel = True
        for back in range(1, len(old)):
            is_parallel &= back < len(new) and (len(old) == len(new) or old[-back] == new[-back])
            targets[old[:-back]].add(new[:-back] if is_parallel else None)
    sole = {old: new.pop() for old, new in targets.items() if len(new) == 1}
    return {old: new for old, new in sole.items() if new is not None} | leaves


class Moves:
    """For one load of `state`. The `entries` are those that `stored` was made from."""

    def __init__(
        self, state: object, stored: Tree, entries: Entries, renames: Renames | None
    ) -> None:
        keys = _new_keys(state, stored, renames)
        self.tree = stored
        """What the planner sees."""
        self.leaves = {old: new for old, new in keys.items() if new != old}
        """From stored keys to the state's, where they differ."""
        if not self.leaves:
            return
        self._all = _with_containers(keys)
        for node in stored.copied:
            if node.copies and node.key in self.leaves:
                self.leaves[node.copies.key] = (*self.leaves[node.key], node.copies.key[-1])
        self.tree = tree_of((self.leaves.get(entry[0], entry[0]), *entry[1:]) for entry in entries)
        for node in stored.walk():
            self._carry_over(node)

    def _moved(self, key: Key) -> Key:
        return self._all.get(key, key)

    def _carry_over(self, old: Node) -> None:
        """What a Preview has found out."""
        new = self.tree.find(self._moved(old.key))
        if old.entry is not None:
            new.entry, new.code, new.shape = old.entry, old.code, old.shape
            new.preview, new.is_false_here = old.preview, old.is_false_here
        new.own_steps = old.own_steps and self._own_steps(old, new)

    def _own_steps(self, old: Node, new: Node) -> list[Step]:
        own = [self._moved((*old.key, step))[-1] for step in old.own_steps or ()]
        known = {self._moved(child.key)[-1] for child in old.children.values()}
        arrivals = [step for step in new.children if step not in known]
        return [step for step in own if step in new.children] + arrivals

    def move_notes(self, loaded: _core.State) -> None:
        """Makes the notes that were loaded speak of the new keys."""

        def moved(field: Any) -> Any:
            if isinstance(field, dict):
                return {self._moved(key): note for key, note in field.items()}
            return [self._moved(key) for key in field]

        for key in loaded.asked_keys() if self.leaves else ():
            if key[0] == _notes.ROOT:
                fields = loaded.value(key)
                loaded.set(key, {name: moved(field) for name, field in fields.items()}, False)
