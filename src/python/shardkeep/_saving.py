"""A save that is under way."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from typing import Any

from shardkeep import _core, _optimizers
from shardkeep._errors import Error
from shardkeep._reports import Report

# The saves that have not been seen to end. The interpreter waits for them before it exits.
_unfinished: set[Saving] = set()


class Saving:
    """What `save_async` returns. The save goes on whether or not this is kept."""

    def __init__(self, pending: _core.PendingSave, is_lazy: bool, lock: threading.RLock) -> None:
        self._pending = pending
        self._is_staged = not is_lazy
        self._lock = lock  # The Checkpointer's.
        self._hooks: list[Any] = []
        _unfinished.add(self)

    def done(self) -> bool:
        """Whether `wait` would return at once. Ranks may get different answers."""
        with self._lock:
            if not self._pending.done():
                return False
            self._end()
            return True

    def wait_staged(self) -> None:
        """Once this returns, the tensors may change. A failure is left for `wait`."""
        if not self._is_staged:
            with self._lock:
                self._pending.wait_staged()
                self._is_staged = True

    def wait(self) -> Report:
        """Returns once the checkpoint is durable, or raises the same Error on every rank."""
        with self._lock:
            try:
                return Report(**self._pending.wait())
            finally:
                self.done()

    def fence(self, *optimizers: Any) -> None:
        """Makes the next `step` of each optimizer call `wait_staged` first.

        A lazy save does this by itself for the optimizers in its state.
        """
        if not self._is_staged:
            for optimizer in map(_optimizers.innermost, optimizers):
                self._hooks.append(optimizer.register_step_pre_hook(lambda *_: self.wait_staged()))

    def _end(self) -> None:
        self._is_staged = True
        while self._hooks:
            self._hooks.pop().remove()
        _unfinished.discard(self)


def finish(saving: Saving) -> None:
    """Waits. An error has been logged, and stays for whoever calls `wait`."""
    with contextlib.suppress(Error):
        saving.wait()


@atexit.register
def _finish_all() -> None:
    for saving in list(_unfinished):
        finish(saving)


os.register_at_fork(after_in_child=_unfinished.clear)
