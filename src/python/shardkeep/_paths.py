"""Keys: the typed paths to the leaves of a state."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Final

# A step is a key of a dict, or one of these two kinds and an index.
LIST: Final = 2
TUPLE: Final = 3
Step = str | int | tuple[int, int]
Key = tuple[Step, ...]

_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")


def is_step(key: object) -> bool:
    return type(key) is str or (type(key) is int and -(2**63) <= key < 2**63)


def index_step(sequence: object, index: int) -> Step:
    return (LIST if isinstance(sequence, list) else TUPLE, index)


def plain_steps(key: Key) -> tuple[str | int, ...]:
    """With just the number of each index."""
    return tuple(step[1] if isinstance(step, tuple) else step for step in key)


def dotted(key: Key) -> str:
    return ".".join(map(str, plain_steps(key)))


def quoted(key: Key) -> str:
    return repr(dotted(key[:16]) + "..." * (len(key) > 16)) if key else "the state"


def in_order(steps: Iterable[Step]) -> list[Step]:
    """The order in which stored keys come back, unless the checkpoint notes another."""
    return sorted(steps, key=lambda step: (type(step).__name__, step))


def integers_as_text(live: Collection[object], stored: Collection[object]) -> dict[int, str]:
    """DCP makes the integer keys of a dict text. Those of `stored`, if `live` shows them to be."""
    if not live or any(type(key) is not int for key in live):
        return {}
    texts = [key for key in stored if isinstance(key, str) and _INTEGER.fullmatch(key)]
    return {int(text): text for text in texts} if len(texts) == len(stored) else {}
