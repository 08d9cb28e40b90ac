"""What the hook must know of a Trainer's set-up: whether it fits, and who reads its folders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from shardkeep import Error, ErrorCode
from shardkeep.accelerate import refuse_unfit, refuse_url

# A subclass that changes these has files of its own to write or to read, in the stock layout.
_BOUND_TO_FILES = (
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_best_model",
)

# Whether the `on_save` of these reporters uploads the step's folder, which by default it does not.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "ClearMLCallback.on_save": lambda self: self._log_model,
    "DVCLiveCallback.on_save": lambda self: self._log_model == "all",
    "MLflowCallback.on_save": lambda self: self._log_artifacts,
    "SwanLabCallback.on_save": lambda self: False,
    "TrackioCallback.on_save": lambda self: False,
    "WandbCallback.on_save": lambda self: self._log_model == "checkpoint",
}


def overrides(trainer: Any, name: str) -> bool:
    return getattr(type(trainer), name) is not getattr(Trainer, name) or name in vars(trainer)


def _misfit(trainer: Any) -> str | None:
    args = trainer.args
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism has checkpoints of its own"
    if args.push_to_hub and args.hub_strategy != "end" and not args.save_only_model:
        return 'the Hub cannot open its steps; set hub_strategy="end"'
    for name in _BOUND_TO_FILES:
        if overrides(trainer, name):
            return f"it overrides {name}, and so depends on the Trainer's own files"
    return None


def refuse_unfit_trainer(trainer: Any) -> None:
    refuse_unfit(trainer.accelerator, trainer.args.save_on_each_node)
    refuse_url("output_dir", trainer.args.output_dir)
    if reason := _misfit(trainer):
        message = f"Shardkeep's hook does not fit this {type(trainer).__name__}: {reason}"
        raise Error(ErrorCode.UNSUPPORTED, message)


def may_read_steps(callback: Any) -> bool:
    """Whether it has an `on_save` that may expect to find the step's folder finished."""
    on_save = getattr(callback.on_save, "__func__", callback.on_save)
    uploads = _UPLOADS.get(getattr(on_save, "__qualname__", ""), lambda self: True)
    return on_save is not TrainerCallback.on_save and bool(uploads(callback))
