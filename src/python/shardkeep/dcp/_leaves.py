"""Takes a state dict apart where DCP does, so that its items have the names that DCP gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from shardkeep import Error, ErrorCode

Path = tuple[str | int, ...]  # An int is an index into a list.


class Leaf(NamedTuple):
    """The `item` that is at `container[step]`."""

    path: Path
    item: Any
    container: Any
    step: Any


def is_stateful(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def with_states(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """The top level of a state dict, with the `state_dict` of each object in its place."""
    return {key: item.state_dict() if is_stateful(item) else item for key, item in items}


def _is_taken_apart(item: object) -> bool:
    if isinstance(item, list):
        return any(isinstance(part, torch.Tensor) or _is_taken_apart(part) for part in item)
    return isinstance(item, Mapping)


def leaves_of(state: Mapping[Any, Any], is_whole: Callable[[str], bool]) -> dict[str, Leaf]:
    """By their dotted names. A container stays one leaf if `is_whole` holds for its name."""
    leaves: dict[str, Leaf] = {}
    _add_leaves(leaves, state, (), "", is_whole)
    return leaves


def _add_leaves(
    leaves: dict[str, Leaf], container: Any, top: Path, prefix: str, is_whole: Callable[[str], bool]
) -> None:
    is_list = isinstance(container, list)
    for step, item in enumerate(container) if is_list else container.items():
        text = str(step)
        path, name = (*top, step if is_list else text), prefix + text
        if not isinstance(item, torch.Tensor) and _is_taken_apart(item) and not is_whole(name):
            _add_leaves(leaves, item, path, f"{name}.", is_whole)
        elif name in leaves:
            reason = f"{leaves[name].path} and {path} both have the name {name!r}"
            raise Error(ErrorCode.INVALID_ARGUMENT, reason, key=name)
        else:
            leaves[name] = Leaf(path, item, container, step)
