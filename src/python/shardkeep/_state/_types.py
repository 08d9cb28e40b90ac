"""The classes that the program has said how to store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_registered: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}


def register_type(
    cls: type[_Item], encode: Callable[[_Item], Any], decode: Callable[[Any], _Item]
) -> None:
    """Lets a state hold instances of `cls`, without pickle."""
    _registered[cls] = (encode, decode)
