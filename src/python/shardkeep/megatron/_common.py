"""Megatron defines the common state as rank 0's, and warns of a rank that has another."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import shardkeep
from shardkeep.megatron._shared import logger, own_rank

_TYPE, _VALUE = "type", "value"


def to_compare(common: dict[Any, Any], as_value: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Only names and hashes are sent, so each item's type is in a name of its own."""
    items = {str(name): item for name, item in common.items()}
    types = {json.dumps([_TYPE, name, str(type(item))]): None for name, item in items.items()}
    return types | {json.dumps([_VALUE, name]): as_value(name, x) for name, x in items.items()}


def warn_of_differences(checkpointer: shardkeep.Checkpointer, compared: dict[str, Any]) -> None:
    """The line has Megatron's format, which is what a search of the logs looks for."""
    differences = [json.loads(name) for name in checkpointer.compare(compared)]
    if not differences:
        return
    own = {entry[1]: entry[2] for entry in map(json.loads, compared) if entry[0] == _TYPE}
    first = dict(own)
    for _, name, kind in (entry for entry in differences if entry[0] == _TYPE):
        if own.get(name) != kind:
            first[name] = kind
        elif first[name] == kind:
            del first[name]
    names = sorted({entry[1] for entry in differences})
    both = [f"({(n,)}, {first[n]}, {own[n]})" for n in names if n in first and n in own]
    logger.warning(
        "Rank %d common state dict differs from rank 0 common state dict. Keys only on rank 0: %s, "
        "Keys only on %d: %s, Mismatched keys: [%s]",
        own_rank(),
        [(name,) for name in names if name not in own],
        own_rank(),
        [(name,) for name in names if name not in first],
        ", ".join(both),
    )
