"""A save that is under way."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from typing import Any

from shardkeep import _core
from shardkeep._runtime._options import SaveOptions
from shardkeep._runtime._reports import Report


class Saving:
    """A save in the background, as `save_async` returns it.

    The save goes on whether or not this is kept. A failure that `wait` has not raised fails the
    next save or, if there is none, the process when it exits.
    """

    def __init__(
        self,
        pending: _core.PendingSave,
        options: SaveOptions,
        lock: threading.RLock,
        session: _core.Session,
    ) -> None:
        self._pending = pending
        self._is_staged = not options.lazy
        self._is_done = False
        self._late_tensors = options.late_tensors
        self._lock = lock  # The Checkpointer's.
        self._session = session
        self._process = os.getpid()
        # Unlike atexit, this runs in the workers of multiprocessing, and not in forked children.
        self._at_exit = multiprocessing.util.Finalize(None, finish, (self,), exitpriority=0)
        self._fence: Any = None
        _watch_the_exit(self._process)
        self._late_tensors.delay_resizing(self.wait_staged)
        if options.lazy and "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            # For all optimizers, since the one that matters may be hidden in any object or none.
            self._fence = register_optimizer_step_pre_hook(lambda *_: self.wait_staged())

    def done(self) -> bool:
        """Whether `wait` would return at once. It never blocks, and ranks may disagree."""
        if not self._lock.acquire(blocking=False):
            return self._is_done
        try:
            if not self._pending.done():
                return False
            self._is_staged = self._is_done = True
            self._late_tensors.release()
            self._at_exit.cancel()
            if self._fence is not None:
                self._fence.remove()
            return True
        finally:
            self._lock.release()

    def done_on_all_ranks(self) -> bool:
        """Whether the save has ended on every rank. Every rank calls it, and gets the same answer.

        It waits for the other ranks to call it, but not for the save. Use it in place of `done`
        if what follows is collective, since all ranks must then take that step together. `wait`
        says whether the save succeeded.
        """
        with self._lock:
            return self._session.all(self.done())

    def wait_staged(self) -> None:
        """Once this returns, the tensors may change. A failure is left for `wait`.

        The `step` of any PyTorch optimizer calls it first.
        """
        if not self._is_staged and self._process == os.getpid():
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


def finish(saving: Saving) -> None:
    """Waits. An error stays for whoever calls `wait`."""
    with saving._lock:
        saving._pending.finish()
        saving.done()


def close_at_exit(tiers: _core.Tiers) -> None:
    """Uploads the last step when the process ends, after any save. A rank that is failing does not,
    since the others would leave it waiting."""

    def close() -> None:
        raised = sys.exc_info()[1]  # In a worker of multiprocessing.
        is_failing = raised is not None and not (isinstance(raised, SystemExit) and not raised.code)
        has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        tiers.close(not is_failing and not has_failed)

    multiprocessing.util.Finalize(None, close, exitpriority=-1)
    _watch_the_exit(os.getpid())


@functools.cache
def _watch_the_exit(process: int) -> None:
    """A worker of multiprocessing ends without the handler by which the engine fails an exit."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _fail_the_exit, exitpriority=-1000)


def _fail_the_exit() -> None:
    if _core.print_unreported_failures():
        sys.stdout.flush()
        os._exit(1)
