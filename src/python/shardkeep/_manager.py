"""The checkpoints of a run."""

from __future__ import annotations

import functools
import operator
import os
import pathlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

from shardkeep import _core
from shardkeep._checkpointer import Checkpointer, planner_for
from shardkeep._defaults import default_checkpointer
from shardkeep._errors import Error, UnfitError, name_of
from shardkeep._runtime._calls import PathLike, describe
from shardkeep._runtime._options import (
    LoadKeywords,
    LoadOptions,
    SaveKeywords,
    SaveOptions,
    number_of,
)
from shardkeep._runtime._reports import (
    Report,
    RestoreReport,
    SweepReport,
    logger,
    with_dotted_keys,
)
from shardkeep._runtime._saving import Saving, close_at_exit

if TYPE_CHECKING:
    from typing_extensions import Unpack

Best = Literal["min", "max"]  # In the order of ManagerOptions::Best.


@dataclass(frozen=True)
class _StepOptions(SaveOptions):
    metric: Any = None

    @functools.cached_property
    def number(self) -> float | None:
        number = self.metric.item() if hasattr(self.metric, "item") else self.metric
        return None if number is None else float(number)

    def for_core(self) -> _core.SaveOptions:
        """All ranks hear of what this raises."""
        if not isinstance(self.metric, SupportsFloat | None):
            reason = f"the metric is a {name_of(type(self.metric))}, not a number"
            raise UnfitError(reason, _core.ErrorCode.INVALID_ARGUMENT)
        _ = self.number
        return super().for_core()


class Manager:
    """Keeps the checkpoints of a run as the folders `root`/step-N.

    It deletes only what a Manager wrote, and a step only once a newer one is durable. Making one
    is collective, as are all its methods but `path_of`.

    Args:
        root: The folder of the run, which all ranks must share.
        keep: How many steps to keep. None keeps all.
        keep_every: Multiples of this are kept as well.
        keep_best: So many of the steps with the best metrics are kept as well.
        best: Whether the best metric is the least, "min", or the greatest, "max".
        incremental: Whether a save takes over from the one before it the tensors whose bytes have
            not changed, by links or by copies within a bucket. Each step's folder is still whole
            by itself. Everything is written in the first save, after a restore or a failed save,
            and when a key, a shape, `compress` or what differs between the ranks changes. So is
            what makes up under a 64th of a save. Up to half of a file that is taken over may be
            out of date, and take up room. The tensors are compared before the call returns, even
            in a lazy save. In a bucket, leave the last step where it is until the save has ended.
        local: A folder on each node's own disk or tmpfs. Steps are then committed there, and only
            some go on to `root`, in the background. Ranks that see the same folder count as one
            node. The nodes keep the last two steps, or one if `keep` is 1, and those that wait for
            an upload. So each needs room for at least three times `copies` times its own share.
        copies: On how many nodes each file is kept, as far as the job has so many.
        upload_every: The first step at or past each multiple of this goes on to `root`. So do
            those that `keep_every` or `keep_best` keep, the first after a rollback or a signal, and
            the last when the process ends without an exception. If more than `keep` are waiting,
            or a node runs short of room, the oldest are left out with a warning.
        save_on_signals: Signals, such as SIGTERM, that make `save_requested` true instead of
            ending the process.
        checkpointer: Give one to choose the group, the pool or the timeout.
    """

    last_restore: RestoreReport | None
    """What the last `restore` did."""

    def __init__(
        self,
        root: PathLike,
        keep: int | None = 3,
        *,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Best = "min",
        incremental: bool = False,
        local: PathLike | None = None,
        copies: int = 2,
        upload_every: int = 1,
        save_on_signals: Iterable[int] = (),
        checkpointer: Checkpointer | None = None,
    ) -> None:
        self.last_restore = None
        self._root = root
        self._checkpointer = checkpointer or default_checkpointer()
        calls = self._checkpointer._calls
        with calls.turn():
            signals = [int(signal) for signal in save_on_signals]
            order = number_of("best", best, Best)
            retention = (keep or 0, keep_every or 0, signals, keep_best or 0, order)
            if local is not None and not os.fspath(local):
                raise Error(_core.ErrorCode.INVALID_ARGUMENT, "local is empty; None means no tier")
            tiers = (local, operator.index(copies), operator.index(upload_every))
            self._impl = _core.Manager(calls.session, root, *retention, bool(incremental), *tiers)
        if local is not None:
            close_at_exit(self._impl.tiers())

    def save(
        self,
        step: int,
        state: object,
        *,
        metric: Any = None,
        **keywords: Unpack[SaveKeywords],
    ) -> Report:
        """Saves `step`, then removes the steps that need not be kept. See `Checkpointer.save`.

        Args:
            metric: A number, or a tensor with one, such as the loss. The step's metric is the mean
                over the ranks that give one, and is committed with the step. If that is NaN, the
                step is saved without a metric, and with a warning.
        """
        calls, step = self._checkpointer._calls, operator.index(step)
        with calls.turn():
            options = _StepOptions(is_async=False, lazy=False, metric=metric, **keywords)
            flat, core_options = calls.flatten(state, self.path_of(step), options)
            return Report(**self._impl.save(flat, step, core_options, options.number))

    def save_async(
        self,
        step: int,
        state: object,
        *,
        metric: Any = None,
        lazy: bool = False,
        **keywords: Unpack[SaveKeywords],
    ) -> Saving:
        """As `save`, in the background. See `Checkpointer.save_async`."""
        calls, step = self._checkpointer._calls, operator.index(step)
        with calls.turn():
            options = _StepOptions(is_async=True, lazy=lazy, metric=metric, **keywords)
            flat, core_options = calls.flatten(state, self.path_of(step), options)
            pending = self._impl.save_async(flat, step, core_options, options.number)
            return calls.follow(pending, options)

    def restore(
        self,
        state: object,
        step: int | None = None,
        *,
        fall_back: bool = False,
        **keywords: Unpack[LoadKeywords],
    ) -> int | None:
        """Loads `step`, or else the latest, and returns which. See `Checkpointer.load`.

        If the run has no step yet, it returns None and leaves `state` as it is. With `fall_back`,
        a damaged step is passed over for the one before it. Once this Manager has gone on to save,
        the steps above the one that it restored are abandoned.

        If `state` is None, it only chooses the step. Then load `path_of` that step yourself.
        """
        calls = self._checkpointer._calls
        with calls.turn():
            options = LoadOptions(**keywords)
            core_options = calls.agreed(describe("restore from", self._root), options.for_core)
            restoration = self._impl.restoration(step, bool(fall_back), core_options)
            loaded = _core.LoadReport()
            while (step := restoration.next()) is not None and state is not None:
                try:
                    loaded, _ = calls.load_once(planner_for(state), restoration.path(), options)
                    break
                except Error as error:
                    try:
                        restoration.failed(error)
                    except Error as final:
                        raise final from error.__cause__
            late = {} if step is None or state is None else calls.late_findings
            self.last_restore = RestoreReport(**with_dotted_keys(restoration.finish(loaded), late))
            return step

    def abandon_after(self, step: int) -> None:
        """For a job that goes on from `step`, but has loaded that from somewhere else.

        The next save abandons the steps above it, as after a `restore`.
        """
        with self._checkpointer._calls.turn():
            self._impl.abandon_after(operator.index(step))

    def steps(self) -> list[int]:
        """The steps that have been committed and not abandoned, in ascending order."""
        with self._checkpointer._calls.turn():
            return self._impl.steps()

    def latest(self) -> int | None:
        """The highest of `steps`, or None if the run has no step yet."""
        return max(self.steps(), default=None)

    def metrics(self) -> dict[int, float]:
        """Of those `steps` that were saved with one. It reads only their manifests."""
        with self._checkpointer._calls.turn():
            return self._impl.metrics()

    def best(self) -> int | None:
        """The step with the best of `metrics`, if there are any. Of equals, it is the earliest."""
        with self._checkpointer._calls.turn():
            return self._impl.best()

    def sweep(self) -> SweepReport:
        """Removes what crashes have left, even where a save cannot tell that it is waste.

        Nothing may be copied into the run meanwhile. Where the file system has no locks, no other
        job may be saving here.
        """
        with self._checkpointer._calls.turn():
            return SweepReport(*self._impl.sweep())

    def save_requested(self) -> bool:
        """Whether any rank has had one of `save_on_signals` since the last call.

        It is one small reduction, and does not wait for a save, so call it at every step.
        """
        with self._checkpointer._calls.turn(waits=False):
            return self._impl.save_requested()

    def upload_latest(self) -> None:
        """Sends the latest step on to the root too, if it is only local. It does not wait."""
        with self._checkpointer._calls.turn():
            self._impl.upload_latest()

    def wait_uploaded(self) -> Report:
        """Returns once the steps that are on their way are in the root.

        The report has only warnings and removed steps.

        Raises:
            Error: If one cannot be sent. It stays on the nodes, and is tried again later.
        """
        with self._checkpointer._calls.turn():
            report = Report(**self._impl.wait_uploaded())
        for warning in report.warnings:
            logger.warning("%s", warning)
        return report

    def path_of(self, step: int) -> pathlib.Path:
        """The folder of `step` in the root, whether or not it has been saved.

        The Manager's Checkpointer can load it even if the step is only local.
        """
        return self._impl.path_of(step)
