"""Saves in the background, with what must follow each once it is durable."""

from __future__ import annotations

import datetime
import functools
import multiprocessing.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

import shardkeep
from shardkeep import Checkpointer, Error, ErrorCode, Manager, Saving


class _Finisher(threading.Thread):
    """Calls `finish` once a save has succeeded. A failure that nobody takes fails the process.

    To start a thread waits for it to get a core, so this is made before the engine is busy.
    """

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__(name="shardkeep-finisher")
        self.saving: SimpleQueue[Saving | None] = SimpleQueue()  # None if it did not start.
        self._finish = finish
        self._failure: Exception | None = None
        # Unlike atexit, this runs in the workers of multiprocessing, and not in forked children.
        self._at_exit = multiprocessing.util.Finalize(None, self._fail_the_exit, exitpriority=-999)
        self.start()

    def run(self) -> None:
        if (saving := self.saving.get()) is None:
            return
        try:
            # `wait` would hold the Checkpointer, which the optimizer needs during a lazy save.
            while not saving.done():
                time.sleep(0.01)
            saving.wait()
            self._finish()
        except Exception as failure:
            self._failure = failure

    def take_failure(self) -> Exception | None:
        self.join()
        self._at_exit.cancel()
        return self._failure

    def _fail_the_exit(self) -> None:
        self.join()
        if self._failure is not None:
            print(f"shardkeep: the last save failed: {self._failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


class Saver:
    """Saves in the background, one at a time, and tidies up after each once it is durable.

    The `accelerator` that a method takes says which ranks there are. The attributes are options of
    `shardkeep.save_async` and `shardkeep.load`. A failure that no method has raised fails the
    process when it exits.
    """

    lazy = False
    compress = False
    staging_bytes: int | None = None
    timeout: float | datetime.timedelta | None = None

    def __init__(self) -> None:
        self._finisher: _Finisher | None = None
        self._per_rank: Literal["own", "first"] = "own"
        self._tier: dict[str, Any] = {}
        self._runs: dict[tuple[Any, ...], Manager] = {}

    @property
    def per_rank(self) -> Literal["own", "first"]:
        """To set it to anything but "own" or "first" is an Error."""
        return self._per_rank

    @per_rank.setter
    def per_rank(self, choice: Literal["own", "first"]) -> None:
        if choice not in ("own", "first"):
            raise Error(ErrorCode.INVALID_ARGUMENT, f"per_rank is {choice!r}, not 'own' or 'first'")
        self._per_rank = choice

    def use_tier(
        self, local: str | os.PathLike[str] | None, copies: int, upload_every: int
    ) -> None:
        """Sets those options of `shardkeep.Manager` for `tiered_run`. None means no local tier."""
        if local is None and (copies, upload_every) != (2, 1):
            reason = "copies and upload_every mean nothing without local"
            raise Error(ErrorCode.INVALID_ARGUMENT, reason)
        tier = {"local": local, "copies": copies, "upload_every": upload_every}
        self._tier = {} if local is None else tier

    @property
    def has_tier(self) -> bool:
        """Whether `use_tier` has set one."""
        return bool(self._tier)

    def tiered_run(self, accelerator: Any, folder: Path, keep: int | None) -> Manager | None:
        """Collective. The Manager of the folder "tiered" in `folder`, if there is a local tier."""
        if not self._tier:
            return None
        root = folder.absolute() / "tiered"
        key = (root, keep, *self._tier.values())
        if key not in self._runs:
            checkpointer = self.checkpointer(accelerator)
            self._runs[key] = Manager(root, keep, checkpointer=checkpointer, **self._tier)
        return self._runs[key]

    def refuse_to_miss_tier(self, accelerator: Any, folder: Path) -> None:
        """Collective. For a resume from the latest step in `folder`, which may be a tiered one."""
        root = folder / "tiered"
        if not self._tier and self.ask_first_rank(accelerator, "resume", (root / "run-id").exists):
            raise Error(
                ErrorCode.INVALID_ARGUMENT,
                f"the latest step may be in {str(root)!r} or its local tier; give install the "
                "option local, name the step, or remove that folder",
                file=str(root),
            )

    def finish_uploads(self, accelerator: Any) -> None:
        """Collective. Returns once the last step of each `tiered_run` is in its root."""
        if self._runs:
            self.wait_on_all_ranks(accelerator)
        for run in self._runs.values():
            run.upload_latest()
            run.wait_uploaded()
        self._runs.clear()

    def checkpointer(self, accelerator: Any) -> Checkpointer:
        """The default Checkpointer for those ranks."""
        return shardkeep.default_checkpointer(
            None if accelerator.num_processes > 1 else shardkeep.SINGLE_PROCESS,
            staging_bytes=self.staging_bytes,
            timeout=self.timeout,
        )

    def load(
        self, accelerator: Any, state: dict[str, Any], folder: Path, *, strict: bool = True
    ) -> None:
        """Collective. Fills `state`. An error that `per_rank` would avoid says how to set that."""
        try:
            self.checkpointer(accelerator).load(
                state, folder, strict=strict, per_rank=self.per_rank
            )
        except Error as error:
            cause, *advice = re.split("(?:use )?the per_rank option", str(error))
            if not advice:
                raise
            reason = f"{cause}give the hook's install per_rank='first' to take the first rank's"
            raise Error(error.code, reason, error.rank, error.key, error.file) from None

    def wait(self) -> None:
        """Returns once the last save has ended here, or raises its failure. Not collective."""
        if failure := self._take_failure():
            raise failure

    def ask_first_rank(self, accelerator: Any, action: str, work: Callable[[], int | None]) -> Any:
        """Collective. Returns what `work` gives on rank 0, after `wait_on_all_ranks`.

        Ranks that each looked at the folders could see different things, and then part ways.

        Args:
            action: What an error says could not be done.
            work: It returns None, a bool or a number that is not negative.
        """

        def answer() -> int:
            number = work() if accelerator.is_main_process else None
            return 0 if number is None else number + 1

        own = self._agree(accelerator, action, answer)
        total = self.checkpointer(accelerator).sum(own)
        return total - 1 if total else None

    def wait_on_all_ranks(self, accelerator: Any) -> None:
        """Collective. Returns once the last save has ended everywhere, or raises on all ranks."""
        self._agree(accelerator, "go on", lambda: None)

    def start(
        self,
        accelerator: Any,
        collect: Callable[[], dict[str, Any]],
        folder: Path,
        finish: Callable[[], None],
    ) -> None:
        """Collective. After `wait_on_all_ranks`, saves what `collect` returns.

        It replaces a checkpoint in `folder`, and leaves other files there. Once the save is
        durable, rank 0 calls `finish` on another thread.
        """
        state = self._agree(accelerator, f"save {str(folder)!r}", collect)
        save = functools.partial(self.checkpointer(accelerator).save_async, state, folder)
        options = {"overwrite": True, "keep_others": True}
        self._follow(save, finish if accelerator.is_main_process else lambda: None, **options)

    def start_step(
        self,
        accelerator: Any,
        collect: Callable[[], dict[str, Any]],
        run: Manager,
        step: int,
        *,
        overwrite: bool,
    ) -> None:
        """As `start`, for a step of a `tiered_run`."""
        state = self._agree(accelerator, f"save step {step}", collect)
        save = functools.partial(run.save_async, step, state)
        self._follow(save, lambda: None, overwrite=overwrite)

    def _follow(
        self, save: Callable[..., Saving], finish: Callable[[], None], **more: bool
    ) -> None:
        self._finisher = _Finisher(finish)
        saving = None
        try:
            saving = save(lazy=self.lazy, compress=self.compress, **more)
        finally:
            self._finisher.saving.put(saving)

    def _agree(self, accelerator: Any, action: str, work: Callable[[], Any]) -> Any:
        failure = self._take_failure()  # Not in `agree`, which holds what the finisher needs.

        def unless_failed() -> Any:
            if failure is not None:
                raise failure
            return work()

        return self.checkpointer(accelerator).agree(action, unless_failed)

    def _take_failure(self) -> Exception | None:
        failure = self._finisher.take_failure() if self._finisher else None
        self._finisher = None
        return failure
