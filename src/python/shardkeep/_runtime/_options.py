"""The keyword arguments of saves and loads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypedDict, get_args

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._runtime._rename import Renames
from shardkeep._runtime._reports import OnProgress, observer
from shardkeep._torch._lazy import LateTensors
from shardkeep._wrappers import PerRankMode

ReplicaMode = Literal["auto", "read_each", "read_once"]


def number_of(name: str, choice: str, choices: object) -> int:
    if choice not in get_args(choices):
        known = ", ".join(map(repr, get_args(choices)))
        raise Error(ErrorCode.INVALID_ARGUMENT, f"{name} is {choice!r}, not one of {known}")
    return get_args(choices).index(choice)


class SaveKeywords(TypedDict, total=False):
    """What every call that saves takes. `Checkpointer.save` explains them."""

    overwrite: bool
    keep_others: bool
    compress: bool
    check_replicas: bool
    progress: OnProgress | None


class LoadKeywords(TypedDict, total=False):
    """What every call that loads takes. `Checkpointer.load` explains them."""

    strict: bool
    cast: bool
    rename: Renames | None
    per_rank: PerRankMode
    replicas: ReplicaMode
    progress: OnProgress | None


@dataclass(frozen=True)
class SaveOptions:
    is_async: bool
    lazy: bool
    overwrite: bool = False
    keep_others: bool = False
    compress: bool = False
    check_replicas: bool = False
    progress: OnProgress | None = None
    late_tensors: LateTensors = field(default_factory=LateTensors, init=False)

    def for_core(self) -> _core.SaveOptions:
        watcher = observer(self.progress, logs_errors=self.is_async)
        options = _core.SaveOptions(
            bool(self.overwrite),
            bool(self.compress),
            bool(self.lazy),
            bool(self.check_replicas),
            watcher,
            self.late_tensors.confirm_unchanged,
        )
        options.keep_others = bool(self.keep_others)
        return options


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    cast: bool = True
    rename: Renames | None = None
    per_rank: PerRankMode = "own"
    replicas: ReplicaMode = "auto"
    progress: OnProgress | None = None

    def for_core(self, complete: bool = False) -> _core.LoadOptions:
        return _core.LoadOptions(
            bool(self.strict),
            bool(self.cast),
            number_of("per_rank", self.per_rank, PerRankMode),
            number_of("replicas", self.replicas, ReplicaMode),
            observer(self.progress),
            complete,
        )
