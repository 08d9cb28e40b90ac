"""The methods that take the place of the Trainer's."""

from __future__ import annotations

import datetime
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers import Trainer

from shardkeep import Error, ErrorCode
from shardkeep.accelerate import Patches, Saver, refuse_url
from shardkeep.transformers import _files, _setups
from shardkeep.transformers._run import STEPS, Run

Stock = Callable[..., Any]

_log = logging.getLogger("shardkeep")
_patches = Patches(transformers, oldest="5.27")
_saver = Saver()
_runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()
_waits_for_callbacks = True
_exact_samples = True


def _run_of(trainer: Any) -> Run:
    return _runs.setdefault(trainer, Run(_saver))


def _validate_args(stock: Stock, self: Any) -> None:
    stock(self)
    _setups.refuse_unfit_trainer(self)


def _train(
    stock: Stock,
    self: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    ignore_keys_for_eval: Any = None,
) -> Any:
    _setups.refuse_unfit_trainer(self)  # It may have been made before `install`.
    refuse_url("resume_from_checkpoint", resume_from_checkpoint)
    readers = filter(_setups.may_read_steps, self.callback_handler.callbacks)
    if _waits_for_callbacks and (names := [type(each).__name__ for each in readers]):
        if _saver.has_tier:
            raise Error(
                ErrorCode.UNSUPPORTED,
                f"a step of a local tier has no folder for on_save of {', '.join(names)} to read; "
                "if it reads none, call install(wait_for_callbacks=False)",
            )
        _log.warning(
            "each save is waited for, since on_save of %s may read the step's folder; if it does "
            "not, call install(wait_for_callbacks=False)",
            ", ".join(names),
        )
    if _saver.has_tier and self.args.save_only_model:
        raise Error(ErrorCode.UNSUPPORTED, "a local tier is to resume from, unlike save_only_model")
    run = _runs[self] = Run(_saver)
    try:
        folder = run.find_step(self, resume_from_checkpoint) if resume_from_checkpoint else None
        if folder is None and trial is None:
            run.refuse_to_start_afresh(self)
        return stock(self, folder, trial, ignore_keys_for_eval)
    finally:
        _runs.pop(self, run).close()


def _save_checkpoint(stock: Stock, self: Any, model: Any, trial: Any) -> None:
    folder = Path(self._get_output_dir(trial), f"{STEPS.prefix}{self.state.global_step}")
    if self.args.save_only_model:  # Such a step is for `from_pretrained`, and not to resume from.
        _saver.ask_first_rank(
            self.accelerator,
            f"save {str(folder)!r}",
            lambda: STEPS.remove(folder) if STEPS.is_ours(folder) else None,
        )
        stock(self, model, trial)
        return
    if self.hp_search_backend is None and trial is None:
        self.store_flos()
    _run_of(self).save(self, folder)
    if _waits_for_callbacks and any(map(_setups.may_read_steps, self.callback_handler.callbacks)):
        _saver.wait()


def _finalize_training(
    stock: Stock, self: Any, trial: Any, num_train_samples: Any, start_time: Any
) -> Any:
    _saver.wait_on_all_ranks(self.accelerator)  # What follows loads one step and removes others.
    _saver.finish_uploads(self.accelerator)
    return stock(self, trial, num_train_samples, start_time)


def _load_from_checkpoint(
    stock: Stock, self: Any, resume_from_checkpoint: Any, model: Any = None
) -> None:
    run, folder = _run_of(self), str(resume_from_checkpoint)
    if not run.is_ours(self, folder):
        stock(self, resume_from_checkpoint, model)
    elif folder != run.resumed:
        run.load_model(self, folder, self.model if model is None else model)


def _load_optimizer_and_scheduler(stock: Stock, self: Any, checkpoint: Any) -> None:
    if checkpoint is not None and _run_of(self).is_ours(self, str(checkpoint)):
        _run_of(self).load_all(self, str(checkpoint), _exact_samples)
    else:
        stock(self, checkpoint)


def _load_scaler(stock: Stock, self: Any, checkpoint: Any) -> None:
    if checkpoint != _run_of(self).resumed:
        stock(self, checkpoint)


def _load_rng_state(stock: Stock, self: Any, checkpoint: Any) -> None:
    run = _run_of(self)
    if not run.restore_random_state(self) and checkpoint != run.resumed:
        stock(self, checkpoint)


def _load_best_model(stock: Stock, self: Any) -> None:
    run, folder = _run_of(self), self.state.best_model_checkpoint
    if run.is_ours(self, folder):
        run.load_model(self, folder, self.model)
    else:
        stock(self)


def _export(self: Any, folder: str) -> None:
    try:
        _saver.checkpointer(self.accelerator).export(self.model, folder, overwrite=True)
    except Error as error:
        if error.code is not ErrorCode.UNSUPPORTED or not self.is_fsdp_enabled:
            raise
        _log.warning("gathering the model on the first rank, since: %s", error)
        self._save(folder, self.accelerator.get_state_dict(self.model))
        return
    if self.args.should_save:
        if (processor := _files.processor_of(self)) is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, Path(folder, "training_args.bin"))


def _save_model(
    stock: Stock, self: Any, output_dir: Any = None, _internal_call: bool = False
) -> None:
    refuse_url("output_dir", output_dir)
    is_sharded = self.is_fsdp_enabled or any(
        isinstance(each, DTensor) for each in self.model.parameters()
    )
    # transformers reorders some weights of a model that it has sharded itself.
    has_own_way = _setups.overrides(self, "_save") or self.is_distributed_loading_by_transformers
    if not is_sharded or has_own_way:
        stock(self, output_dir, _internal_call)
        return
    _saver.wait_on_all_ranks(self.accelerator)
    _export(self, self.args.output_dir if output_dir is None else output_dir)
    if self.args.push_to_hub and not _internal_call:
        self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def install(
    *,
    per_rank: Literal["own", "first"] = "own",
    exact_samples: bool = True,
    wait_for_callbacks: bool = True,
    lazy: bool = False,
    compress: bool = False,
    staging_bytes: int | None = None,
    timeout: float | datetime.timedelta | None = None,
    local: str | os.PathLike[str] | None = None,
    copies: int = 2,
    upload_every: int = 1,
) -> None:
    """Makes every Trainer, and every subclass of it, save and resume with Shardkeep.

    Each `checkpoint-N` is written in the background, and `train` returns once the last is durable.
    A failure is raised by the next save, or at the end. `save_total_limit` removes a step only once
    a newer one is durable, and never the best one.

    A step holds the keys "model", "optimizer" and "scheduler", beside the usual configuration,
    tokenizer and trainer_state.json. Under PEFT, "model" is the adapter and whatever else training
    changes. `shardkeep.export` makes a folder for `from_pretrained` of it. With `save_only_model`,
    the steps are such folders already, and are not written in the background.

    `resume_from_checkpoint` passes over a latest step whose save was cut short, also if it is
    named, as `get_last_checkpoint` does. If that was the run's first save, training starts afresh.
    A step that the Trainer wrote is loaded by the Trainer. On another number of ranks, keep the
    batch size over all ranks, since the Trainer counts its place in the data in steps. The random
    generators then stay as they were seeded.

    `save_model` writes a model that FSDP has sharded with no gather, whatever its
    `state_dict_type`. What `shardkeep.export` refuses is gathered as before, with a warning.

    To call `install` again only changes the options.

    Args:
        per_rank: With "first", a resume on another number of ranks gives all of them the first
            rank's copy of what differed. With "own", that is an error, except for buffers.
        exact_samples: Whether it is an error to resume with another batch size over all ranks, or
            within an epoch of "group_by_length" on another number of ranks. Either repeats or skips
            samples. With `ignore_data_skip` it is never an error.
        wait_for_callbacks: Whether a save ends before any callback's `on_save` runs, so that it
            finds a finished folder. Reporters that do not upload checkpoints are never waited for.
        lazy: As for `shardkeep.save_async`, like `compress`, `staging_bytes` and `timeout`.
        local: As for `shardkeep.Manager`, like `copies` and `upload_every`. The steps are then
            `tiered/step-N` in `output_dir`, with no other files, and `resume_from_checkpoint=True`
            finds them, as does naming the highest `checkpoint-N`. To start afresh beside them is an
            error. A step that is the best so far, or of a trial, is a `checkpoint-N` as before.
            `train` returns once the last step is in `output_dir`.

    Raises:
        Error: With the code UNSUPPORTED, if the hook does not fit this version of transformers.
            Making a Trainer raises the same under DeepSpeed, Megatron-LM, XLA, SageMaker's model
            parallelism and `save_on_each_node`, if steps are to be pushed to the Hub, or if a
            subclass overrides a method that reads or writes the Trainer's own files.
    """
    global _exact_samples, _waits_for_callbacks
    _saver.per_rank = per_rank
    _saver.use_tier(local, copies, upload_every)
    methods: dict[str, Stock] = {
        "_validate_args": _validate_args,
        "train": _train,
        "_save_checkpoint": _save_checkpoint,
        "_finalize_training": _finalize_training,
        "_load_from_checkpoint": _load_from_checkpoint,
        "_load_optimizer_and_scheduler": _load_optimizer_and_scheduler,
        "_load_scaler": _load_scaler,
        "_load_rng_state": _load_rng_state,
        "_load_best_model": _load_best_model,
        "save_model": _save_model,
    }
    _patches.apply({(Trainer, name): ours for name, ours in methods.items()})
    _saver.lazy, _saver.compress = lazy, compress
    _saver.staging_bytes, _saver.timeout = staging_bytes, timeout
    _exact_samples, _waits_for_callbacks = exact_samples, wait_for_callbacks


def uninstall() -> None:
    """Gives the Trainer its own methods back, and waits for the last save."""
    _patches.revert()
    _saver.wait()


def wait() -> None:
    """Returns once the last step is durable, or raises its failure. It is not collective."""
    _saver.wait()
