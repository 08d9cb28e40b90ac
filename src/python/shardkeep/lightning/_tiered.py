"""A callback whose steps a Manager with a local tier keeps."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from shardkeep import Error, ErrorCode, Manager
from shardkeep.lightning import _install, _places, _writer
from shardkeep.lightning._places import PathLike

# Lightning runs callbacks of this class last, when the others have taken the step too.
_Checkpoint: Any = importlib.import_module(f"{_install.packages()[0]}.callbacks").Checkpoint


class TieredCheckpoint(_Checkpoint):  # type: ignore[misc]
    """Saves every few steps to the nodes' own folders. Use it with `install`::

        often = TieredCheckpoint("run", every_n_train_steps=10, local="/dev/shm/run")
        Trainer(callbacks=[often]).fit(module, ckpt_path="run")

    With its root as `ckpt_path`, the Trainer resumes from the latest step in any tier, or starts
    afresh if the run has none. `fit` ends with a save, and returns once that is in the root. A
    `ModelCheckpoint` can run beside it, and Lightning then adds none of its own.

    Args:
        root: As for `shardkeep.Manager`, like `local`, `copies`, `upload_every` and `keep`.
        every_n_train_steps: It saves when `trainer.global_step` is a multiple of this.
    """

    best_model_path = ""
    """Lightning asks for it if the Trainer has no ModelCheckpoint."""

    def __init__(
        self,
        root: PathLike,
        *,
        every_n_train_steps: int,
        local: PathLike,
        copies: int = 2,
        upload_every: int = 1,
        keep: int | None = 3,
    ) -> None:
        if every_n_train_steps < 1:
            reason = f"every_n_train_steps is {every_n_train_steps}, but must be positive"
            raise Error(ErrorCode.INVALID_ARGUMENT, reason)
        self._root, self._interval = _places.full_path(root), every_n_train_steps
        self._options: dict[str, Any] = {"keep": keep, "local": local, "copies": copies}
        self._options["upload_every"] = upload_every
        self._kept_by: Manager | None = None
        self._last_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept_by": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Refuses a Trainer that was made before `install`."""
        if not hasattr(trainer.strategy, "shardkeep_hook"):
            reason = "call shardkeep.lightning.install() before you make a Trainer"
            raise Error(ErrorCode.UNSUPPORTED, f"TieredCheckpoint cannot save; {reason}")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """The first save abandons the steps above the one that the run starts from."""
        self._last_step, manager = trainer.global_step, self._manager_of(trainer)
        _writer.finish(trainer.strategy)
        if self._last_step == 0 and not trainer.fast_dev_run and manager.latest():
            raise Error(
                ErrorCode.ALREADY_EXISTS,
                f"{_places.text_of(self._root)!r} has steps; give it to fit as ckpt_path or, to "
                "start afresh, remove what it holds",
                file=_places.text_of(self._root),
            )
        manager.abandon_after(self._last_step)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """Saves, if it is time to."""
        if trainer.global_step % self._interval == 0:
            self._save(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Saves the last step, and waits until it is in the root."""
        if trainer.fast_dev_run:
            return
        self._save(trainer)
        _writer.finish(trainer.strategy)
        self._manager_of(trainer).upload_latest()
        self._manager_of(trainer).wait_uploaded()

    def is_root(self, path: PathLike) -> bool:
        """Whether `path` is the root."""
        return not _places.is_out_of_reach(path) and _places.full_path(path) == self._root

    def latest(self, trainer: Any) -> Path | None:
        """Collective. The folder of the step to resume from, whichever tier has it."""
        _writer.finish(trainer.strategy)
        step = self._manager_of(trainer).restore(None)
        return None if step is None else self._manager_of(trainer).path_of(step)

    def _manager_of(self, trainer: Any) -> Manager:
        if self._kept_by is None:
            checkpointer = _writer.checkpointer_of(trainer.strategy)
            self._kept_by = Manager(self._root, checkpointer=checkpointer, **self._options)
        return self._kept_by

    def _save(self, trainer: Any) -> None:
        step = trainer.global_step
        if step != self._last_step and not trainer.fast_dev_run:
            self._last_step = step
            trainer.strategy.shardkeep_hook.save_step(self._manager_of(trainer), step)
