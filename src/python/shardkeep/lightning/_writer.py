"""The process's save in the background, and what the first rank does once that is durable."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shardkeep import (
    SINGLE_PROCESS,
    Checkpointer,
    Error,
    ErrorCode,
    Manager,
    Saving,
    default_checkpointer,
)
from shardkeep.lightning import _places
from shardkeep.lightning._contents import Packed
from shardkeep.lightning._places import PathLike, full_path, place_of, text_of

_POLL_SECONDS = 0.05
_LONGEST_LAG_SECONDS = 90  # NFS may take a minute to show another host's change.


def _change(path: Path, work: Callable[[], None]) -> None:
    try:
        work()
    except OSError as cause:
        reason = f"cannot update {text_of(path)!r}: {cause}"
        raise Error(ErrorCode.STORAGE, reason, file=text_of(path)) from cause


class _PendingSave:
    """A thread waits for the save, and then makes the changes in order, but none after an error."""

    def __init__(self, start: Callable[[], Saving], staged: Path | None = None) -> None:
        self.will_exist: dict[Path, bool] = {}
        self._staged = staged
        self._error: Exception | None = None
        self._thread = ThreadPoolExecutor(1, "shardkeep")
        # To start a thread waits for it to get a core, so that comes before the engine is busy.
        self._thread.submit(lambda: None)
        self._last_task = self._thread.submit(self._run, start().wait)
        # Unlike atexit, this runs in the ranks that multiprocessing has started.
        self._at_exit = multiprocessing.util.Finalize(None, self._end_or_fail, exitpriority=-999)

    def then(self, path: Path, work: Callable[[], None], will_exist: bool) -> None:
        self.will_exist[path] = will_exist
        self._last_task = self._thread.submit(self._run, lambda: _change(path, work))

    def end(self) -> Exception | None:
        self._last_task.result()
        self._thread.shutdown()
        self._at_exit.cancel()
        return self._error

    def wait_for_name(self) -> None:
        deadline = time.monotonic() + _LONGEST_LAG_SECONDS
        while self._staged and self._staged.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            if self._error is None:
                work()
        except Exception as error:
            self._error = error

    def _end_or_fail(self) -> None:
        if (error := self.end()) is not None:
            print(f"shardkeep: a save in the background failed: {error}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


_pending: list[_PendingSave] = []  # At most one.
os.register_at_fork(after_in_child=_pending.clear)


def checkpointer_of(strategy: Any) -> Checkpointer:
    return default_checkpointer(None if strategy.world_size > 1 else SINGLE_PROCESS)


def _end_the_save() -> Exception | None:
    error = _pending[0].end() if _pending else None
    _pending.clear()
    return error


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise error


def wait() -> None:
    """Returns once the save in the background is durable and has its name, or raises its error.

    Call it before your own code reads, moves or deletes checkpoints. Any ranks may call it. The
    next save or load waits by itself, as do the end of `Trainer.fit` and the interpreter's exit.
    """
    for pending in list(_pending):
        _raise(_end_the_save())
        pending.wait_for_name()


def finish(strategy: Any) -> None:
    """As `wait`, but collective, and with one outcome on all ranks."""
    error = _end_the_save()
    checkpointer_of(strategy).agree("finish the last save", lambda: _raise(error))


def save(strategy: Any, collect: Callable[[], Packed], given: PathLike, background: bool) -> None:
    """Saves what `collect` returns, at the first rank's path: a metric in it may differ."""
    error = _end_the_save()
    checkpointer, is_first_rank = checkpointer_of(strategy), strategy.is_global_zero

    def prepare() -> tuple[Path, Path | None, Packed]:
        _raise(error)
        path = full_path(given)
        return path, place_of(path).staging_folder(path) if is_first_rank else None, collect()

    path, staged, packed = checkpointer.agree("save a Lightning checkpoint", prepare)
    state = packed.to_save(checkpointer, strategy.world_size)
    staged = strategy.broadcast(staged)
    assert staged is not None

    def publish() -> None:
        then(strategy, path, lambda: place_of(path).publish(staged, path), will_exist=True)

    def start() -> Saving:
        return checkpointer.save_async(state, staged, overwrite=True, keep_others=True)

    if background:
        _pending.append(_PendingSave(start, staged))
        publish()
    else:
        checkpointer.save(state, staged, overwrite=True, keep_others=True)
        checkpointer.agree("save a Lightning checkpoint", publish)


def save_step(
    strategy: Any, collect: Callable[[], Packed], manager: Manager, step: int, background: bool
) -> None:
    finish(strategy)
    checkpointer = checkpointer_of(strategy)
    packed = checkpointer.agree("save a Lightning checkpoint", collect)
    state = packed.to_save(checkpointer, strategy.world_size)
    if background:
        _pending.append(_PendingSave(lambda: manager.save_async(step, state, overwrite=True)))
    else:
        manager.save(step, state, overwrite=True)


def then(strategy: Any, path: Path, work: Callable[[], None], *, will_exist: bool) -> None:
    """Has the first rank change `path`, but only once the last save has succeeded."""
    if strategy.is_global_zero and _pending:
        _pending[0].then(path, work, will_exist)
    elif strategy.is_global_zero:
        _change(path, work)


def will_exist(path: Path) -> bool:
    """For the first rank: whether `path` exists once the changes that are waiting are made."""
    planned = _pending[0].will_exist.get(path) if _pending else None
    return place_of(path).exists(path) if planned is None else planned


def find(strategy: Any, given: PathLike) -> Path | None:
    """Collective. The first rank's path, or None if Lightning is to load that itself."""
    finish(strategy)
    is_ours = checkpointer_of(strategy).agree(
        "find a Lightning checkpoint",
        lambda: strategy.is_global_zero and _places.is_for_shardkeep(given),
    )
    found: Path | None = strategy.broadcast(full_path(given) if is_ours else None)
    return found
