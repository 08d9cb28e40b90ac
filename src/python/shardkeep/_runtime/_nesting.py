"""Finds stored keys by their dotted names, where a state is nested otherwise than its checkpoint.

So `{"model.bias": tensor}` loads what `{"model": module}` has saved, and the other way round.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardkeep._paths import Key, Step, dotted, index_step, is_step, plain_steps
from shardkeep._state._stored import Node
from shardkeep._torch import _instances
from shardkeep._torch._kinds import Kind, kind_of
from shardkeep._torch._names import tensors_of


def items_of(container: Any) -> Iterator[tuple[Step, Any]]:
    """Of a dict, a sequence or a dataclass. Anything else has none."""
    kind = kind_of(container)
    if kind is Kind.DICT:
        yield from ((name, item) for name, item in container.items() if is_step(name))
    elif kind is Kind.SEQUENCE:
        yield from ((index_step(container, index), item) for index, item in enumerate(container))
    elif kind is Kind.INSTANCE and type(container) not in _instances.codecs:
        yield from _instances.contents_of(container).items()


def may_be_nested_otherwise(item: Any, node: Node) -> bool:
    """It is quick, and false for most loads."""
    if kind_of(item) is Kind.MODULE:
        return any(child.children for child in node.children.values())
    for step, part in items_of(item) if node.children else ():
        child = node.children.get(step)
        if child is None or (child.children and may_be_nested_otherwise(part, child)):
            return True
    return False


class _Cut(NamedTuple):
    head: str
    rest: Key
    is_between_steps: bool


def _cuts(key: Key) -> Iterator[_Cut]:
    """At each dot of its name and at the end, from the end back."""
    for index in reversed(range(len(key))):
        before, text = dotted((*key[:index], "")), dotted(key[index : index + 1])
        yield _Cut(before + text, key[index + 1 :], True)
        dot = len(text)
        while (dot := text.rfind(".", 0, dot)) >= 0:
            yield _Cut(before + text[:dot], (text[dot + 1 :], *key[index + 1 :]), False)


class _Place(NamedTuple):
    key: Key
    is_asked_for: bool  # If not, the state has only a container that it would be in.


class Nesting:
    """Says where the keys of `stored` belong in `state`."""

    def __init__(self, state: object, stored: Node) -> None:
        self._state = state
        self._stored = stored
        self._items: dict[int, dict[str, tuple[Step, Any]]] = {}  # By the id of their container.

    def place(self, key: Key, is_renamed: bool) -> Key:
        """A key that is not renamed moves only to where nothing is stored."""
        if isinstance(self._state, Mapping):
            if plain_steps(key) in self._state:  # A FlatState may have whole keys as names.
                return key
            if repr(key) in self._state:  # As `inspect` lists it, if its dotted name is another's.
                return (repr(key),)
        return self._place(self._state, key, Node(()) if is_renamed else self._stored).key

    def _items_by_name(self, item: Any) -> dict[str, tuple[Step, Any]]:
        if id(item) not in self._items:
            items = tensors_of(item).items() if kind_of(item) is Kind.MODULE else items_of(item)
            self._items[id(item)] = {dotted((step,)): (step, part) for step, part in items}
        return self._items[id(item)]

    def _place(self, item: Any, key: Key, stored: Node) -> _Place:
        items = self._items_by_name(item)
        if not key or not items:
            return _Place(key, True)
        best = None
        for place in self._places_among(items, key, stored):
            if place.is_asked_for:
                return place
            best = best or place
        return best or _Place(key, False)

    def _places_among(
        self, items: dict[str, tuple[Step, Any]], key: Key, stored: Node
    ) -> Iterator[_Place]:
        def below(step: Step, part: Any, rest: Key) -> _Place:
            place = self._place(part, rest, stored[step])
            return _Place((step, *place.key), place.is_asked_for)

        first = dotted(key[:1])
        if first in items:
            yield below(key[0], items[first][1], key[1:])
        for cut in _cuts(key):
            if cut.head == first or cut.head not in items:
                continue
            step, part = items[cut.head]
            is_leaf = part is not None and kind_of(part) in (Kind.TENSOR, Kind.VALUE)
            if step not in stored.children and (cut.is_between_steps or not is_leaf):
                yield below(step, part, cut.rest)
