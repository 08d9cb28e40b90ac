"""Megatron's local checkpoints, as the steps of a Manager with a local tier."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron._load import load
from shardkeep.megatron._save import save_with
from shardkeep.megatron._shared import as_megatron_errors, check_path, logger, settings

_ROOT_NAME = "tiered"

is_local = contextvars.ContextVar("is_local", default=False)
"""Whether the optimizer's state that Megatron asks for now is for a local checkpoint."""

_has_steps = contextvars.ContextVar("has_steps", default=False)  # When the job began.


def marking_local(call: Callable[..., Any], is_load: bool) -> Callable[..., Any]:
    """A load chooses the optimizer's form only for a local checkpoint, and otherwise reads it."""

    @functools.wraps(call)
    def marked(*arguments: Any, **options: Any) -> Any:
        is_brief = is_load or options.get("non_persistent_ckpt", False)
        token = is_local.set(is_brief and _flags().non_persistent_ckpt_type == "local")
        try:
            return call(*arguments, **options)
        finally:
            is_local.reset(token)

    return marked


def resuming_first(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron takes a run that has only local steps for a new one, and would load those as it does
    --pretrained-checkpoint: at iteration 0, and without the optimizer."""

    def resolve_checkpoint_load_dir(checkpoint: Any, **options: Any) -> Any:
        folder = options.get("load_dir", checkpoint.load)
        is_run = folder is not None and folder == checkpoint.load
        if is_run and checkpoint.non_persistent_ckpt_type == "local" and _has_steps.get():
            return folder, False
        return resolve(checkpoint, **options)

    return resolve_checkpoint_load_dir


def _flags() -> Any:
    return sys.modules["megatron.training.global_vars"].get_run_config().checkpoint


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
        return load(sharded_state_dict, self.folder, strict=_flags().dist_ckpt_strictness)


class LocalCheckpoints:
    """In place of nvidia-resiliency-ext's LocalCheckpointManager, whose replication is not used."""

    def __init__(
        self, folder: str, repl_strategy: Any = None, *, copies: int, upload_every: int
    ) -> None:
        self.local_ckpt_dir = folder
        self._found: Path | None = None
        options: dict[str, Any] = {"local": folder, "copies": copies, "upload_every": upload_every}
        with as_megatron_errors():
            runs = list(dict.fromkeys(filter(None, [_flags().save, _flags().load])))
            if not runs:
                raise Error(ErrorCode.INVALID_ARGUMENT, "local checkpoints need --save or --load")
            for run in runs:
                check_path(run)
            options["checkpointer"] = shardkeep.default_checkpointer(timeout=settings.timeout)
            self._managers = [
                shardkeep.Manager(os.path.join(run, _ROOT_NAME), keep=2, **options) for run in runs
            ]
            self._manager = self._managers[0]
            _has_steps.set(any(manager.steps() for manager in self._managers))

    def find_latest(self) -> int:
        """Megatron takes this step, unless it has a later one of its own."""
        with as_megatron_errors():
            for manager in self._managers:
                if (step := self._choose(manager)) is not None:
                    self._found = manager.path_of(step)
                    return step
        return -1

    @staticmethod
    def _choose(manager: shardkeep.Manager) -> int | None:
        if (wanted := _flags().ckpt_step) is not None:
            manager.abandon_after(wanted)
            return int(wanted) if wanted in manager.steps() else None
        try:
            return manager.restore(None)
        except Error as error:
            has_own = sys.modules["megatron.training.checkpointing"].checkpoint_exists
            if error.code is not ErrorCode.CORRUPT or not has_own(_flags().load):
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
            may_share=_flags().non_persistent_local_ckpt_algo == "fully_parallel",
            is_async=is_async,
        )
