"""What one load asks the engine for, and how its answers become Python objects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardkeep import _dtypes, _notes, _values
from shardkeep._absorb import Absorber
from shardkeep._core import ErrorCode
from shardkeep._errors import Error, UnfitError, as_error
from shardkeep._kinds import is_dtensor
from shardkeep._paths import LIST, TUPLE, Key, Step, in_order, quoted
from shardkeep._stored import Entry, Node
from shardkeep._tensors import Views
from shardkeep._wrappers import PerRank

# Called once the engine has loaded. It returns the object that belongs at its key.
Finish = Callable[[], Any]


def naming(key: Key, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Error:
        raise
    except Exception as cause:
        raise as_error(cause, quoted(key)) from cause


class Requests:
    """Asks for the leaves of a state, and for whole subtrees that it has no objects for."""

    def __init__(self, root: Node, all_ranks: bool) -> None:
        self._views = Views(writable=True)
        self.state = self._views.state
        self.missing: set[Key] = set()  # To be set before anything is finished.
        self.absorber = Absorber()
        self._root = root
        self._all_ranks = all_ranks
        self._has_dtensors = False
        self._made: list[Node] = []  # The tensors that had no place to go.
        self._stored_notes = root.children.pop(_notes.ROOT, Node(()))
        self._asked_notes: list[Key] = []

    def tensor(self, node: Node, item: Any) -> Finish:
        self._views.add(node.key, item)
        self._has_dtensors |= is_dtensor(item)
        return lambda: item

    def value(self, node: Node, old: Any) -> Finish:
        """If it is not stored, the engine refuses or reports that for all ranks."""
        self.state.set(node.key, None, False)
        return lambda: (
            self.absorber.absorb(old, self._loaded(node)) if node.entry is Entry.VALUE else old
        )

    def per_rank(self, node: Node, item: PerRank) -> Finish:
        self.state.set(node.key, None, True)

        def finish() -> PerRank:
            if node.key not in self.missing:
                loaded = self._loaded(node)
                item.value = loaded if self._all_ranks else self.absorber.absorb(item.value, loaded)
            return item

        return finish

    def whole(self, node: Node, old: Any = None) -> Finish:
        """All that is stored at `node`, in place of `old`. Tensors are made on the host."""
        if node.is_value or not node.exists:
            return self.value(node, old)
        if node.entry is Entry.VALUE:
            self.state.set(node.key, None, False)
        elif node.entry is not None and node.children:
            raise Error(
                ErrorCode.UNSUPPORTED, f"{quoted(node.key)} is stored, and has keys below it"
            )
        elif node.entry is Entry.PER_RANK:
            return self.per_rank(node, PerRank())
        self.ask_for_notes()
        if node.entry is Entry.TENSOR:
            self._made.append(node)
            memory = naming(
                node.key, lambda: self._views.add_blank(node.key, node.code, node.shape)
            )
            made = functools.partial(_dtypes.over, memory, node.code, node.shape)
            return lambda: self.absorber.absorb(old, made(as_numpy=node.key in self.notes.arrays))
        parts = {step: self.whole(child) for step, child in node.children.items()}
        return lambda: self.absorber.absorb(old, self._assemble(node, parts))

    def refuse_unsharded_optimizers(self) -> None:
        """The `state_dict` of a fresh optimizer does not say how its state is to be sharded."""
        for made in self._made if self._has_dtensors else ():
            owner = functools.reduce(Node.__getitem__, made.key[:-3], self._root)
            if made.shape and made.key[-3:-2] == ("state",) and owner["param_groups"].exists:
                raise Error(
                    ErrorCode.MISMATCH,
                    f"{quoted(owner.key)} is the state_dict of a fresh optimizer, which would get "
                    "whole tensors beside a sharded model; put the optimizer itself in the state",
                )

    def ask_for_notes(self) -> None:
        if not self._asked_notes:
            self._asked_notes = [note.key for note in self._stored_notes.children.values()]
            for key in self._asked_notes:
                self.state.set(key, None, False)

    @functools.cached_property
    def notes(self) -> _notes.Notes:
        notes = _notes.Notes()
        for key in sorted(self._asked_notes, key=repr):
            notes.add_stored(self.state.value(key))
        return notes

    def order_of(self, node: Node) -> list[Step]:
        noted = [step for step in self.notes.orders.get(node.key, ()) if step in node.children]
        return list(dict.fromkeys([*noted, *in_order(node.children)]))

    def _loaded(self, node: Node) -> Any:
        return naming(node.key, lambda: _values.decode(self.state.value(node.key)))

    def _assemble(self, node: Node, parts: dict[Step, Finish]) -> Any:
        for kind, make in ((LIST, list), (TUPLE, tuple)):
            indices = [step[1] for step in parts if isinstance(step, tuple) and step[0] == kind]
            if parts and sorted(indices) == list(range(len(parts))):
                return make(parts[kind, index]() for index in range(len(parts)))
        items = {
            step[1] if isinstance(step, tuple) else step: parts[step]()
            for step in self.order_of(node)
        }
        if len(items) < len(parts):
            raise as_error(UnfitError("it is both a list and a dict"), quoted(node.key))
        return items
