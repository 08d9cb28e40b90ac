"""Saves, loads and gathers, for one group of ranks."""

from __future__ import annotations

import copy
import datetime
import enum
import functools
import json
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Final, TypeAlias, TypeVar

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._hub._export import Export, ExportKeywords
from shardkeep._hub._loading import join_parts
from shardkeep._listing import Listing, listing_of
from shardkeep._paths import Step, dotted
from shardkeep._runtime import _gather
from shardkeep._runtime._calls import Calls, Limits, PathLike, Planner
from shardkeep._runtime._options import (
    LoadKeywords,
    LoadOptions,
    SaveKeywords,
    SaveOptions,
)
from shardkeep._runtime._reports import LoadReport, Report, with_dotted_keys
from shardkeep._runtime._saving import Saving
from shardkeep._state import _flat_state, _values
from shardkeep._state._claims import claims_of
from shardkeep._state._unflatten import Unflattener
from shardkeep._wrappers import FlatState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack


class _Alone(enum.Enum):
    SINGLE_PROCESS = enum.auto()


SINGLE_PROCESS: Final = _Alone.SINGLE_PROCESS
"""As a `group`: this process alone, whatever torch.distributed says."""

Group: TypeAlias = "ProcessGroup | _Alone | None"
Timeout = float | datetime.timedelta | None
_Result = TypeVar("_Result")


def resolve(group: Group) -> Any:
    """None is all ranks, or this process if torch.distributed has not been set up."""
    dist: Any = sys.modules.get("torch.distributed")
    if group is None:
        has_world = dist is not None and dist.is_available() and dist.is_initialized()
        return dist.group.WORLD if has_world else SINGLE_PROCESS
    if group is not SINGLE_PROCESS and not (dist and isinstance(group, dist.ProcessGroup)):
        raise Error(
            ErrorCode.INVALID_ARGUMENT, f"{group!r} is not a process group that this rank is in"
        )
    return group


def _seconds(timeout: Timeout) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise Error(ErrorCode.INVALID_ARGUMENT, "timeout must be positive")
    return 600 if seconds is None else min(seconds, 1e9)


def _limits(staging_bytes: int | None, timeout: Timeout) -> Limits:
    if staging_bytes and operator.index(staging_bytes) < 4 << 20:
        reason = f"staging_bytes is {staging_bytes}, and must be at least 4 MiB"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)
    return Limits(staging_bytes or 0, math.ceil(_seconds(timeout) * 1000))


def _wants(state: object) -> Callable[[Step], bool]:
    """Whether anything below a stored top-level key may have a dotted name that `state` has."""
    if not isinstance(state, Mapping):
        return lambda step: True
    starts = functools.cache(lambda: {str(name).partition(".")[0] for name in state})
    return lambda step: dotted((step,)).partition(".")[0] in starts()


def planner_for(state: object) -> Planner:
    if isinstance(state, FlatState):
        return Planner(
            functools.partial(_flat_state.plan_load, state),
            claims=functools.partial(_flat_state.claims_of, state),
            state=state,
        )
    return Planner(
        lambda stored, requests: Unflattener(requests).plan(state, stored),
        _wants(state),
        may_ask_for_nothing=False,
        claims=functools.partial(claims_of, state),
        state=state,
        join_parts=functools.partial(join_parts, state),
    )


class Checkpointer:
    """Saves and loads. It keeps its staging pool and its plan from one call to the next.

    Making one and calling it are collective: all ranks of `group` do so in the same order, with
    the same path and options. A call succeeds on all of them, or raises the same Error on all.
    Each call first lets an earlier `save_async` finish.

    Args:
        group: A torch.distributed group, or SINGLE_PROCESS. It only says who takes part; nothing
            is sent on it. The default is all ranks, or this process if there are none.
        staging_bytes: A hard cap on the host memory that tensors pass through, of 4 MiB or more.
            By default a blocking call takes 64 MiB, and `save_async` what it needs if that is free.
        timeout: How many seconds to wait for a rank that makes no progress. The default is 600.
        threads: How many threads copy, checksum and do I/O. The default is 2 to 4.
    """

    def __init__(
        self,
        group: Group = None,
        *,
        staging_bytes: int | None = None,
        timeout: Timeout = None,
        threads: int | None = None,
    ) -> None:
        members, self._limits = resolve(group), _limits(staging_bytes, timeout)
        gloo = None
        if members is not SINGLE_PROCESS and members.size() > 1:
            from shardkeep._runtime._gloo import GlooNetwork

            gloo = GlooNetwork.beside(members, _seconds(timeout))
        self._came_before_the_ranks = group is None and members is SINGLE_PROCESS
        session = _core.Session(
            gloo, self._limits.staging_bytes, threads or 0, self._limits.timeout_ms
        )
        self._own_calls = Calls(session, gloo, self._limits)

    def _with_limits(self, staging_bytes: int | None, timeout: Timeout) -> Checkpointer:
        """One that takes turns with this on the same engine and connections."""
        other = copy.copy(self)
        other._limits = _limits(staging_bytes, timeout)
        return other

    @property
    def _calls(self) -> Calls:
        world = resolve(None) if self._came_before_the_ranks else SINGLE_PROCESS
        if world is not SINGLE_PROCESS and world.size() > 1:
            raise Error(
                ErrorCode.INVALID_ARGUMENT,
                "this Checkpointer or Manager was made before init_process_group, so it knows "
                "nothing of the other ranks; make it afterwards",
            )
        self._own_calls.wanted_limits = self._limits
        return self._own_calls

    def save(
        self,
        state: object,
        path: PathLike,
        **keywords: Unpack[SaveKeywords],
    ) -> Report:
        """Writes the folder `path`, which all ranks must share. It is durable on return.

        The keywords are all off by default.

        Keyword Args:
            overwrite: Replace a checkpoint at `path`. It stays whole until the new one is.
            keep_others: The folder may hold other files, which all stay, even if they look like a
                model. Only a checkpoint of Shardkeep or DCP needs `overwrite`, and is replaced.
            compress: Compress tensors without loss, bfloat16 weights to about two thirds. A load
                needs no option.
            check_replicas: Compare in full what several ranks hold, and fail unless it is equal,
                a module's buffers apart. Without it, large tensors are compared by a sample, and
                each rank's copy of a value or a small tensor is kept if they differ.
            progress: Called with a `Progress` about ten times a second, on another thread.
        """
        calls = self._calls
        with calls.turn():
            options = SaveOptions(is_async=False, lazy=False, **keywords)
            flat, core_options = calls.flatten(state, path, options)
            return Report(**calls.session.save(flat, path, core_options))

    def save_async(
        self,
        state: object,
        path: PathLike,
        *,
        lazy: bool = False,
        **keywords: Unpack[SaveKeywords],
    ) -> Saving:
        """Returns once the state is captured, and writes in the background. See `save`.

        Args:
            lazy: Return before large tensors are captured. They must then stay as they are until
                `Saving.wait_staged`, which the next step of any PyTorch optimizer calls. If one
                changes too soon, the save fails.
        """
        calls = self._calls
        with calls.turn():
            options = SaveOptions(is_async=True, lazy=lazy, **keywords)
            flat, core_options = calls.flatten(state, path, options)
            pending = calls.session.save_async(flat, path, core_options)
            return calls.follow(pending, options)

    def load(
        self,
        state: object,
        path: PathLike,
        **keywords: Unpack[LoadKeywords],
    ) -> LoadReport:
        """Fills `state` in place from a checkpoint of any layout, or of another format.

        Keys are found by their dotted names, so `{"model.bias": tensor}` loads from what
        `{"model": module}` saved. A model of transformers also loads from what `save_pretrained`
        wrote, where that has other tensors than it has in memory, as it does for experts.

        Keyword Args:
            strict: Whether it is an error if a key is not stored, or if no rank asks for one that
                is stored below a top-level key of `state`. If not, the report lists them. The
                default is True.
            cast: Whether float16, bfloat16, float32 and float64 may be loaded as one another.
                The default is True.
            rename: From regular expressions to their replacements, as for `re.sub`. They change the
                stored dotted names, one after the other, and the load is as if the result had been
                stored. An optimizer's names have those of its parameters in them, so
                `{r"\\bold\\.": "new."}` renames a layer, or the whole model, in both. Errors and
                the report, `missing` apart, give the stored names. Every rank hears of every key.
            per_rank: For a PerRank, or what differed between the ranks, from another number of
                ranks. With "own", the default, that is an error. With "own_or_skip" it counts as
                missing, and with "first" every rank gets the first one's. With "all", a PerRank
                gets a list of every saving rank's, whatever their number.
            replicas: Whether ranks that want the same bytes "read_each" or "read_once" and pass
                them on. "auto", the default, is the second if they are on several hosts.
            progress: Called with a `Progress` about ten times a second, on another thread.
        """
        calls = self._calls
        with calls.turn():
            options = LoadOptions(**keywords)
            report, _ = calls.load(planner_for(state), path, options)
            return LoadReport(**with_dotted_keys(report.fields(), calls.late_findings))

    def export(self, source: object, folder: PathLike, **keywords: Unpack[ExportKeywords]) -> None:
        """Writes a model as a folder that `from_pretrained` of transformers or PEFT opens.

        The tensors are those that `save_pretrained` would write: experts that are fused in memory
        are taken apart, and tied weights are there once. Of a model with an adapter, only the
        adapter is written. Save the tokenizer yourself, afterwards.

        No rank holds the model. The ranks share the files, and each streams its own in bounded
        memory, though each lists all the tensors. A live model is first saved as it is sharded,
        within `folder`, so the disk needs room for it twice. After an error, `folder` is as it was.

        Args:
            source: A module, however it is sharded or wrapped; a dict of tensors; or the path of a
                checkpoint in any format, or of a run, which stands for its latest step.
            folder: All ranks must share it.

        Keyword Args:
            key: The dotted name of the model in `source`, such as "model". With a configuration,
                it is needed only if there are several such models.
            config: A configuration of transformers or PEFT, or the path of its file or folder. By
                default it is the model's own, or the one in the checkpoint's folder. The tensors
                are checked against it. With none, or with one for code that transformers lacks,
                they are written under the names that they have. Without the live model, an adapter
                must be a LoRA named "default".
            dtype: Such as `torch.bfloat16`. Floats are cast as by `ckpt-convert --dtype`.
            max_file_bytes: Of the tensors in one file. The default is 5 GB.
            overwrite: Write into a folder that is not empty. Only a model in it is replaced, along
                with its tokenizer if the new one has another configuration.

        Raises:
            Error: With the code UNSUPPORTED for what only `save_pretrained` can write: a quantized
                model, several adapters, or tensors that are reshaped or computed on their way to
                the disk.
        """
        calls = self._calls
        with calls.turn():
            Export(calls, folder, **keywords).run(source)

    def gather(self, tensor: Any, dst: int = 0) -> Any:
        """Returns a CPU tensor on the rank `dst`, counted within the group, and None elsewhere.

        A DTensor, a Shard or Shards is assembled. Any other tensor is this rank's batch: the
        batches are joined along axis 0 in the order of the ranks, and their lengths may differ.
        """
        calls = self._calls
        with calls.turn():
            return _gather.gather(calls, tensor, dst)

    def inspect(self, path: PathLike) -> Listing:
        """Lists the checkpoint at `path`, as `shardkeep.inspect` does, but on all ranks together.

        They share the reading of a Shardkeep checkpoint's index. Each still gets the whole
        listing, so where a load's report says enough, prefer that in a large job.
        """
        calls = self._calls
        with calls.turn():
            return listing_of(calls.retrying(lambda: calls.session.take_inventory(path, [()]))[1])

    def agree(self, action: str, work: Callable[[], _Result]) -> _Result:
        """Calls `work` on each rank, and returns this rank's result once all have succeeded.

        If it raises on any rank, all raise the same Error. Put in it what a hook does before a
        save or after a load, so that a rank that fails does not leave the others waiting.

        Args:
            action: What the error says could not be done: "cannot ACTION: ...". It must be the
                same on all ranks.
            work: It must not call this Checkpointer. An Error that it raises keeps its code. Any
                other exception becomes the cause of one with the code INVALID_ARGUMENT.
        """
        calls = self._calls
        with calls.turn():
            return calls.agreed(action, work)

    def sum(self, number: int) -> int:
        """Adds up an integer from each rank, modulo 2**64, and returns the sum on all of them."""
        calls = self._calls
        with calls.turn():
            own = calls.agreed("add up numbers", lambda: operator.index(number) % 2**64)
            return calls.session.sum(own)

    def compare(self, values: Mapping[str, Any]) -> list[str]:
        """Returns the sorted names at which this rank's `values` differ from the first rank's.

        A name that only one of the two has is among them. Values are equal if they would be stored
        alike, bit for bit. Only the names and a hash of each value are sent.
        """

        def digests() -> dict[str, str]:
            return {str(name): _values.digest(item, (str(name),)) for name, item in values.items()}

        calls = self._calls
        with calls.turn():
            own = calls.agreed("compare values", digests)
            first = json.loads(calls.session.from_first_rank(json.dumps(own)))
            return sorted({name for name, _ in own.items() ^ first.items()})

    def release(self) -> None:
        """Gives the staging pool back until the next call."""
        with self._own_calls.turn(is_collective=False):
            self._own_calls.session.release()
