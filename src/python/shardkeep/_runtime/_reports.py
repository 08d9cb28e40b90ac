"""Seeing what a call is doing, and what it did."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._paths import dotted
from shardkeep._state import _notes

_logger = logging.getLogger("shardkeep")


@dataclass(frozen=True)
class Report:
    """What this rank did during a call. Times are in seconds."""

    bytes: int  # Of the state, written or read, before any compression.
    blocked: float  # How long the engine held the caller up.
    phases: dict[str, float]
    pool_peak: int  # The most bytes that were staged at once.
    slowest_rank: int
    warnings: list[str]
    removed_steps: list[int]  # By a Manager, after its save.


@dataclass(frozen=True)
class LoadReport(Report):
    """The lists have dotted keys, cover the whole job, and are the same on every rank."""

    missing: list[str]  # Asked for, but not stored.
    unused: list[str]  # Stored, but asked for by no rank.
    cast: list[str]  # Loaded as another dtype.
    padded: list[str]  # Loaded into another shape.


@dataclass(frozen=True)
class RestoreReport(LoadReport):
    step: int | None  # None if the run has no step yet.
    damaged_steps: list[int]  # That were passed over. The warnings say why.


@dataclass(frozen=True)
class SweepReport:
    files: int  # That were removed,
    bytes: int  # and their size.
    warnings: list[str]


@dataclass(frozen=True)
class Progress:
    phase: str
    bytes: int  # That this rank has moved in this phase,
    total_bytes: int  # and that it will.


OnProgress = Callable[[Progress], object]


def with_dotted_keys(fields: dict[str, Any]) -> dict[str, Any]:
    for name in ("missing", "unused", "cast", "padded"):
        fields[name] = [dotted(key) for key in fields[name] if key[0] != _notes.ROOT]
    return fields


def observer(progress: OnProgress | None, logs_errors: bool = False) -> _core.Observer:
    """An error needs logging only if it may never be raised."""

    def log(level: int, message: str) -> None:
        severity = (logging.DEBUG, logging.WARNING, logging.ERROR)[level]
        if logs_errors or severity < logging.ERROR:
            _logger.log(severity, "%s", message)

    if progress is None:
        return _core.Observer(None, log)
    return _core.Observer(lambda *fields: progress(Progress(*fields)), log)
