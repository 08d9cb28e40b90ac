"""Megatron's local checkpoints, as the steps of a Manager with a local tier."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron import _files, _release
from shardkeep.megatron._load import load
from shardkeep.megatron._release import checkpoint_flags
from shardkeep.megatron._save import save_with
from shardkeep.megatron._shared import (
    MegatronError,
    as_megatron_errors,
    check_path,
    logger,
    settings,
)

_ROOT_NAME = "tiered"

is_local = contextvars.ContextVar("is_local", default=False)
"""Whether the optimizer's state that Megatron asks for now is for a local checkpoint."""

_has_steps = contextvars.ContextVar("has_steps", default=False)  # When the job began.

# The run that a load asks for, unless that load resumes the job.
_other_run: contextvars.ContextVar[Any] = contextvars.ContextVar("other_run", default=None)


def _uses_local() -> bool:
    return getattr(checkpoint_flags(), "non_persistent_ckpt_type", None) == "local"


def _call_with(variable: contextvars.ContextVar[Any], value: Any, call: Callable[[], Any]) -> Any:
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)


def _by_name(call: Callable[..., Any], arguments: Any, options: Any) -> dict[str, Any]:
    return dict(zip(_release.parameters_of(call), arguments, strict=False)) | dict(options)


def marking_saves(save_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_checkpoint)
    def marked(*arguments: Any, **options: Any) -> Any:
        is_brief = _by_name(save_checkpoint, arguments, options).get("non_persistent_ckpt")
        call = functools.partial(save_checkpoint, *arguments, **options)
        return _call_with(is_local, bool(is_brief) and _uses_local(), call)

    return marked


def marking_loads(load_checkpoint: Callable[..., Any], has_tier: bool) -> Callable[..., Any]:
    """A load chooses the optimizer's form only for a local checkpoint, and otherwise reads it."""

    @functools.wraps(load_checkpoint)
    def marked(*arguments: Any, **options: Any) -> Any:
        given = _by_name(load_checkpoint, arguments, options)
        run, flags = _release.folder_of_load(given), checkpoint_flags()
        call = functools.partial(load_checkpoint, *arguments, **options)
        if has_tier and _uses_local():
            is_finetune = flags.finetune if given.get("finetune") is None else given["finetune"]
            other = (run or "") if is_finetune or run != flags.load else None
            return _call_with(_other_run, other, lambda: _call_with(is_local, True, call))
        if run and given.get("ckpt_step", getattr(flags, "ckpt_step", None)) is None:
            _refuse_to_miss_tier(run)
        return call()

    return marked


def _refuse_to_miss_tier(run: str) -> None:
    root = os.path.join(run, _ROOT_NAME)
    if _files.path_of(os.path.join(root, "run-id")).exists():
        raise MegatronError(
            ErrorCode.INVALID_ARGUMENT,
            f"the latest step may be in {root!r} or its local tier; call install(local=True) and "
            "pass --non-persistent-ckpt-type local, name a step with --ckpt-step, or remove that "
            "folder",
            file=root,
        )


def counting_local_steps(stock: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Megatron takes a run that has only local steps for a new one, and would load those as it does
    --pretrained-checkpoint: at iteration 0, and without the optimizer."""

    @functools.wraps(stock)
    def checkpoint_exists(checkpoints_path: Any) -> bool:
        is_run = checkpoints_path is not None and checkpoints_path == checkpoint_flags().load
        return (is_run and _uses_local() and _has_steps.get()) or stock(checkpoints_path)

    return checkpoint_exists


def as_it_is(state: Any, *_: Any, **__: Any) -> tuple[Any, None]:
    """In place of `MCoreTensorAwareStateDict.from_state_dict`."""
    return state, None


@dataclasses.dataclass
class _Step:
    folder: str

    def to_state_dict(self, sharded_state_dict: Any, **_: Any) -> Any:
        """With None, it loads only the common state."""
        if sharded_state_dict is None:
            return load({}, self.folder)
        return load(sharded_state_dict, self.folder, strict=checkpoint_flags().dist_ckpt_strictness)


class LocalCheckpoints:
    """In place of nvidia-resiliency-ext's LocalCheckpointManager, whose replication is not used."""

    def __init__(
        self, folder: str, repl_strategy: Any = None, *, copies: int, upload_every: int
    ) -> None:
        self.local_ckpt_dir = folder
        self._found: Path | None = None
        options: dict[str, Any] = {"local": folder, "copies": copies, "upload_every": upload_every}
        with as_megatron_errors():
            runs = list(
                dict.fromkeys(filter(None, [checkpoint_flags().save, checkpoint_flags().load]))
            )
            if not runs:
                raise Error(ErrorCode.INVALID_ARGUMENT, "local checkpoints need --save or --load")
            for run in runs:
                check_path(run)
            options["checkpointer"] = shardkeep.default_checkpointer(timeout=settings.timeout)
            self._managers = {
                run: shardkeep.Manager(os.path.join(run, _ROOT_NAME), keep=2, **options)
                for run in runs
            }
            self._manager = self._managers[runs[0]]
            _has_steps.set(any(manager.steps() for manager in self._managers.values()))

    def find_latest(self) -> int:
        """Megatron takes this step, unless it has a later one of its own."""
        with as_megatron_errors():
            if (other := _other_run.get()) is not None:
                return self._find_in(other)
            for manager in self._managers.values():
                if (step := self._choose(manager)) is not None:
                    self._found = manager.path_of(step)
                    return step
        return -1

    def _find_in(self, run: str) -> int:
        """For a load of only the weights of `run`. With --finetune, the job starts at 0."""
        manager = self._managers.get(run)
        step = None if manager is None else self._choose(manager)
        if manager is not None and step is not None:
            self._found = manager.path_of(step)
        if checkpoint_flags().finetune and run == (checkpoint_flags().load or ""):
            self._manager.abandon_after(-1)
        return -1 if step is None else step

    @staticmethod
    def _choose(manager: shardkeep.Manager) -> int | None:
        if (wanted := checkpoint_flags().ckpt_step) is not None:
            manager.abandon_after(wanted)
            return int(wanted) if wanted in manager.steps() else None
        try:
            return manager.restore(None)
        except Error as error:
            has_own = inspect.unwrap(_release.find(f"{_release.CALLS}:checkpoint_exists"))
            if error.code is not ErrorCode.CORRUPT or not has_own(checkpoint_flags().load):
                raise
            logger.warning("Megatron's own last step is loaded, since: %s", error)
            manager.abandon_after(-1)
            return None

    def load(self) -> tuple[_Step, str]:
        return _Step(str(self._found)), str(self._found)

    def save(self, state_dict: Any, iteration: int, is_async: bool = False) -> Any:
        start = self._manager.save_async if is_async else self._manager.save
        return save_with(
            functools.partial(start, iteration),
            state_dict,
            self._manager.path_of(iteration),
            may_share=checkpoint_flags().non_persistent_local_ckpt_algo == "fully_parallel",
            is_async=is_async,
        )
