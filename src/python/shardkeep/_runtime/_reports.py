"""Seeing what a call is doing, and what it did."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._paths import Key, dotted
from shardkeep._state import _notes

logger = logging.getLogger("shardkeep")


@dataclass(frozen=True)
class Report:
    """What this rank did during a call. Times are in seconds.

    Attributes:
        bytes: How much of the state it wrote or read, before any compression.
        blocked: How long the engine held the caller up.
        phases: The time of each phase, by name, such as "plan" and "write".
        pool_peak: The most bytes that were in the staging pool at once.
        slowest_rank: The rank that took longest to move its bytes. It is the same on all ranks.
        warnings: What went wrong without failing the call.
        removed_steps: The steps that a Manager removed after its save.
    """

    bytes: int
    blocked: float
    phases: dict[str, float]
    pool_peak: int
    slowest_rank: int
    warnings: list[str]
    removed_steps: list[int]


@dataclass(frozen=True)
class LoadReport(Report):
    """What a load did. The lists have dotted names, and are the same on every rank.

    Only what a module's load hooks leave over is listed just on the ranks that have the module.

    Attributes:
        missing: What was asked for, but is not stored.
        unused: What is stored, but was asked for by no rank.
        cast: The tensors that were loaded as another dtype.
        padded: The tensors that were loaded into another shape.
    """

    missing: list[str]
    unused: list[str]
    cast: list[str]
    padded: list[str]


@dataclass(frozen=True)
class RestoreReport(LoadReport):
    """What `Manager.restore` did.

    Attributes:
        step: The step that was loaded, or None if the run has no step yet.
        damaged_steps: The steps that were passed over. The warnings say why.
        lost_steps: Later steps, of which the nodes have lost a part.
    """

    step: int | None
    damaged_steps: list[int]
    lost_steps: list[int]


@dataclass(frozen=True)
class SweepReport:
    """What `Manager.sweep` did.

    Attributes:
        files: How many files it removed.
        bytes: Their size.
        warnings: What went wrong without failing the call.
    """

    files: int
    bytes: int
    warnings: list[str]


@dataclass(frozen=True)
class Progress:
    """How far a call has come on this rank, as its `progress` function is told.

    Attributes:
        phase: What it is doing, such as "write".
        bytes: How much this rank has moved in this phase.
        total_bytes: How much it will have moved when the phase ends.
    """

    phase: str
    bytes: int
    total_bytes: int


OnProgress = Callable[[Progress], object]


def with_dotted_keys(fields: dict[str, Any], late: dict[str, list[Key]]) -> dict[str, Any]:
    for name in ("missing", "unused", "cast", "padded"):
        fields[name] = [
            dotted(key) for key in fields[name] + late.get(name, []) if key[0] != _notes.ROOT
        ]
    return fields


def observer(progress: OnProgress | None, logs_errors: bool = False) -> _core.Observer:
    """An error needs logging only if it may never be raised."""

    def log(level: int, message: str) -> None:
        severity = (logging.DEBUG, logging.WARNING, logging.ERROR)[level]
        if logs_errors or severity < logging.ERROR:
            logger.log(severity, "%s", message)

    if progress is None:
        return _core.Observer(None, log)
    return _core.Observer(lambda *fields: progress(Progress(*fields)), log)
