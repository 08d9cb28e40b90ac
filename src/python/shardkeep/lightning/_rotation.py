"""ModelCheckpoint, with saves that are not durable when they return.

It saves a step, removes an older one, and saves or links "last". Here the first rank does all but
the first of those once the step is durable, and the removal last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardkeep import Error, ErrorCode
from shardkeep.lightning import _bucket, _writer
from shardkeep.lightning._places import PathLike, full_path, is_in_bucket, place_of, text_of

# For these methods of ModelCheckpoint, that of Rotation which is called instead.
WRAPPERS = {
    "_find_last_checkpoints": "find_last_checkpoints",
    "_link_checkpoint": "link_checkpoint",
    "_remove_checkpoint": "remove_checkpoint",
    "_save_checkpoint": "save_checkpoint",
    "_save_last_checkpoint": "save_last_checkpoint",
    "file_exists": "file_exists",
    "setup": "setup",
}


class Rotation:
    """For one Trainer. The `WRAPPERS` take the stock method, and then its arguments."""

    def __init__(self, strategy: Any) -> None:
        self.is_saving = False  # Whether a ModelCheckpoint has asked for the present save.
        self._strategy = strategy
        self._just_saved: PathLike | None = None
        self._source_of_last: PathLike | None = None
        self._held_removals: list[PathLike] = []

    def clones(self, filepath: PathLike) -> bool:
        """Makes "last" from the step just saved, if there is one. A save would wait for that."""
        if self._source_of_last is None:
            return False
        source, path = full_path(self._source_of_last), full_path(filepath)
        if source != path:
            self._then(path, lambda: place_of(path).clone(source, path))
        return True

    def remove(self, filepath: PathLike) -> None:
        path = full_path(filepath)
        self._then(path, lambda: place_of(path).remove(path), will_exist=False)

    def resume(self, trainer: Any, checkpoint: dict[str, Any], path: Path) -> None:
        """A clone or a link has the state of its source, which does not yet know of it."""
        name = text_of(path)
        for callback in trainer.checkpoint_callbacks:
            state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
            if "last_model_path" in state and name in callback._find_last_checkpoints(trainer):
                state["last_model_path"] = name

    def find_last_checkpoints(self, stock: Any, callback: Any, trainer: Any) -> Any:
        """Lightning's own lose their scheme, and so are never found in a bucket."""
        folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
        if not is_in_bucket(folder):
            return stock(callback, trainer)
        callback.dirpath, callback._fs = text_of(full_path(folder)), _bucket.store()
        return {f"s3://{key}" for key in stock(callback, trainer)}

    def setup(self, stock: Any, callback: Any, trainer: Any, *others: Any, **named: Any) -> None:
        stock(callback, trainer, *others, **named)
        if is_in_bucket(folder := full_path(callback.dirpath)):
            callback.dirpath = text_of(folder)  # fsspec takes a URL as it is spelt.
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                raise Error(
                    ErrorCode.UNSUPPORTED,
                    f"{type(logger).__name__} uploads only checkpoints that are single files, so "
                    "it would upload none; set log_model=False",
                )

    def file_exists(self, stock: Any, callback: Any, filepath: PathLike, trainer: Any) -> Any:
        exists = trainer.is_global_zero and _writer.will_exist(full_path(filepath))
        return self._strategy.reduce_boolean_decision(exists, all=False)

    def save_checkpoint(self, stock: Any, callback: Any, trainer: Any, filepath: str) -> None:
        self.is_saving = True
        try:
            stock(callback, trainer, filepath)
        finally:
            self.is_saving = False
        self._just_saved = filepath

    def save_last_checkpoint(
        self, stock: Any, callback: Any, trainer: Any, monitor_candidates: Any
    ) -> None:
        """Lightning calls it after each of the callback's saves, even without `save_last`."""
        is_same_step = callback._last_global_step_saved == trainer.global_step
        is_own = is_same_step and self._just_saved == callback._last_checkpoint_saved
        self._source_of_last = self._just_saved if is_own else None
        try:
            stock(callback, trainer, monitor_candidates)
        finally:
            self._just_saved = self._source_of_last = None
            removals, self._held_removals = self._held_removals, []
        for filepath in removals:
            if filepath != callback.last_model_path:
                self._strategy.remove_checkpoint(filepath)

    def remove_checkpoint(self, stock: Any, callback: Any, trainer: Any, filepath: str) -> None:
        if callback.save_last == "link":  # The link may still lead to it.
            self._held_removals.append(filepath)
        else:
            stock(callback, trainer, filepath)

    def link_checkpoint(
        self, stock: Any, callback: Any, trainer: Any, filepath: str, linkpath: str
    ) -> None:
        target, path = full_path(filepath), full_path(linkpath)
        if target != path:
            self._then(path, lambda: place_of(path).link(target, path))
        self._strategy.barrier()

    def _then(self, path: Path, work: Callable[[], None], will_exist: bool = True) -> None:
        _writer.then(self._strategy, path, work, will_exist=will_exist)


def wrap(name: str, stock: Any) -> Callable[..., Any]:
    """The method `name` of ModelCheckpoint. It is as before for a Trainer without a hook."""
    is_static = isinstance(stock, staticmethod)
    position = 1 if name == "file_exists" else 0

    @functools.wraps(stock)
    def method(callback: Any, *arguments: Any, **named: Any) -> Any:
        trainer = named["trainer"] if "trainer" in named else arguments[position]
        if hook := getattr(trainer.strategy, "shardkeep_hook", None):
            return getattr(hook.rotation, WRAPPERS[name])(stock, callback, *arguments, **named)
        return stock(*arguments, **named) if is_static else stock(callback, *arguments, **named)

    return method
