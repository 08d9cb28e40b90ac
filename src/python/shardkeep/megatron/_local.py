"""Megatron's local checkpoints, as the steps of a Manager with a local tier."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron._load import load
from shardkeep.megatron._save import save_with
from shardkeep.megatron._shared import as_megatron_errors, check_path, logger, settings

_ROOT_NAME = "tiered"

is_local = contextvars.ContextVar("is_local", default=False)
"""Whether the optimizer's state that Megatron asks for now is for a local checkpoint."""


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
        self._run = _flags().save or _flags().load
        self._latest: int | None = None
        with as_megatron_errors():
            if not self._run:
                raise Error(ErrorCode.INVALID_ARGUMENT, "local checkpoints need --save or --load")
            check_path(self._run)
            self._manager = shardkeep.Manager(
                os.path.join(self._run, _ROOT_NAME),
                keep=2,
                local=folder,
                copies=copies,
                upload_every=upload_every,
                checkpointer=shardkeep.default_checkpointer(timeout=settings.timeout),
            )

    def find_latest(self) -> int:
        """Megatron takes this step, unless it has a later one of its own."""
        with as_megatron_errors():
            try:
                self._latest = self._manager.restore(None)
            except Error as error:
                has_own = sys.modules["megatron.training.checkpointing"].checkpoint_exists
                if error.code is not ErrorCode.CORRUPT or not has_own(_flags().load):
                    raise
                logger.warning("Megatron's own last step is loaded, since: %s", error)
                self._latest = None
        return -1 if self._latest is None else self._latest

    def load(self) -> tuple[_Step, str]:
        assert self._latest is not None
        folder = str(self._manager.path_of(self._latest))
        return _Step(folder), folder

    def save(self, state_dict: Any, iteration: int, is_async: bool = False) -> Any:
        start = self._manager.save_async if is_async else self._manager.save
        return save_with(
            functools.partial(start, iteration),
            state_dict,
            self._manager.path_of(iteration),
            may_share=_flags().non_persistent_local_ckpt_algo == "fully_parallel",
            is_async=is_async,
        )
