"""What the strategy of a Trainer does in place of its own saving and loading."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode, Manager
from shardkeep.lightning import _places, _random, _writer
from shardkeep.lightning._contents import (
    Bulk,
    Packed,
    Stored,
    Weights,
    dicts_in,
    is_position,
    is_stored_live,
    pack,
)
from shardkeep.lightning._hook import Hook, Options
from shardkeep.lightning._places import PathLike
from shardkeep.lightning._rotation import Rotation

_MODEL = "state_dict"
_OPTIMIZERS = "optimizer_states"
_LOOPS = "loops"
_CALLBACKS = "callbacks"
_RANDOM = "shardkeep_random"
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_ONLY_FOR_FITTING = (_LOOPS, _OPTIMIZERS, "lr_schedulers")


class _LiveOptimizers(list[Any]):
    """Stands for the optimizers' states until Lightning has made the optimizers to load into."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored


def _without_models(hyper_parameters: Any) -> Any:
    """The weights of a model that `save_hyperparameters` took are in the `state_dict` already."""
    models = [
        name
        for name, item in hyper_parameters.items()
        if isinstance(item, torch.nn.Module) and any(True for _ in item.parameters())
    ]
    if not models:
        return hyper_parameters
    reason = f"the hyper-parameters {models} are not saved; give them to load_from_checkpoint"
    warnings.warn(reason, stacklevel=1)
    return {name: item for name, item in hyper_parameters.items() if name not in models}


def _live_optimizers(stored: Stored) -> list[str]:
    return [key for key, kind in stored.kinds.items() if kind == "optimizer"]


def _fit_loop(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get(_LOOPS, {}).get("fit_loop", {})


def _loader_states(checkpoint: dict[str, Any]) -> Any:
    return _fit_loop(checkpoint).get("state_dict", {}).get("combined_loader", [])


def _is_mid_epoch(checkpoint: dict[str, Any]) -> bool:
    progress = _fit_loop(checkpoint).get("epoch_loop.batch_progress", {})
    return not progress.get("is_last_batch", True)


def _loaders_may_start_afresh(checkpoint: dict[str, Any]) -> bool:
    """Whether their states say nothing but that an epoch has ended."""
    states = _loader_states(checkpoint)
    has_more = any(part.get("dataset_state") is not None for part in dicts_in(states))
    return all(map(is_position, states)) and not has_more and not _is_mid_epoch(checkpoint)


def _has_lightnings_state(callback: Any) -> bool:
    """Such as the time or a metric as this rank saw it. The first rank's stands for the job's."""
    module: str = type(callback).state_dict.__module__
    return module.startswith(("lightning.", "pytorch_lightning."))


class TrainerHook(Hook):
    """With a model that is whole on each rank, Lightning gets the dict that it saved, and all its
    hooks can change that. A sharded model is loaded in place, as Lightning does it."""

    METHODS = (
        "barrier",
        "lightning_module_state_dict",
        "load_checkpoint",
        "load_optimizer_state_dict",
        "on_train_batch_start",
        "on_train_start",
        "optimizer_state",
        "remove_checkpoint",
        "save_checkpoint",
        "teardown",
    )

    def __init__(self, trainer: Any, is_sharded: bool, options: Options) -> None:
        super().__init__(trainer, is_sharded, options)
        self.rotation = Rotation(self.strategy)
        self._trainer = trainer
        # Lightning takes the first of its checkpoint callbacks for the one that knows the best.
        trainer.callbacks.sort(key=lambda callback: hasattr(callback, "is_root"))
        self._has_saved = False
        self._step_folder: Path | None = None  # Which may exist only in the local tier.
        self._random: dict[str, Any] | None = None  # From a load until the first batch.
        self._is_mid_epoch = False

    def lightning_module_state_dict(self) -> Any:
        if self.is_sharded:  # Lightning would copy it to the CPU, or gather it.
            return self.strategy.lightning_module.state_dict()
        return self.stock("lightning_module_state_dict")()

    def optimizer_state(self, optimizer: Any) -> Any:
        if any(is_stored_live(each, self.is_sharded) for each in self.strategy.optimizers):
            return optimizer
        return self.stock("optimizer_state")(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: object = None
    ) -> None:
        self.refuse_options(storage_options)
        if not self.rotation.clones(filepath):
            # Other callers go on to use the checkpoint, or to requeue the job.
            background = self.options.background and self.rotation.is_saving
            self._has_saved = True
            self.save(lambda: self._pack(checkpoint), filepath, background)

    def save_step(self, manager: Manager, step: int) -> None:
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint()
        self._has_saved = True
        background = self.options.background
        _writer.save_step(self.strategy, lambda: self._pack(checkpoint), manager, step, background)

    def find_step(self, path: PathLike) -> PathLike | None:
        """For the root of a TieredCheckpoint, its latest step if it has one. Otherwise `path`."""
        for callback in self._trainer.checkpoint_callbacks:
            if hasattr(callback, "is_root") and callback.is_root(path):
                folder: Path | None = callback.latest(self._trainer)
                if folder is None and self._trainer.state.fn != "fit":
                    raise Error(ErrorCode.NOT_FOUND, f"{str(path)!r} has no step", file=str(path))
                self._step_folder = folder
                return folder
        return path

    def remove_checkpoint(self, filepath: PathLike) -> None:
        self.rotation.remove(filepath)

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> Any:
        path, self._step_folder = self._step_folder, None
        path = path or _writer.find(self.strategy, checkpoint_path)
        if path is None:
            return self.stock("load_checkpoint")(checkpoint_path, weights_only=weights_only)
        stored, is_fitting = self.open(path), self._trainer.state.fn == "fit"
        unused: tuple[str, ...] = () if is_fitting else _ONLY_FOR_FITTING
        if is_fitting and stored.has_other_ranks and _loaders_may_start_afresh(stored.values):
            _loader_states(stored.values).clear()
            unused = (_LOOPS,)
        stored.check_ranks(unused)
        left_out = _live_optimizers(stored)
        is_in_place = self.is_sharded or _MODEL in stored.subclasses
        if is_in_place:
            self._load_in_place(stored, with_optimizers=self.is_sharded and is_fitting)
            left_out += [_MODEL, _OPTIMIZERS] if self.is_sharded else [_MODEL]
        keys = [key for key in stored.kinds if key not in left_out]
        checkpoint = stored.read(keys, self._callback_states, _HYPER_PARAMETERS, unused)
        if is_in_place:
            checkpoint[_MODEL] = self.strategy.lightning_module.state_dict()
        if not self.is_sharded and _live_optimizers(stored):
            checkpoint[_OPTIMIZERS] = _LiveOptimizers(stored)
        if is_fitting:
            self._resume(checkpoint, stored)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get(_OPTIMIZERS)
        if not isinstance(states, _LiveOptimizers):
            self.stock("load_optimizer_state_dict")(checkpoint)
            return
        names = Weights(self.strategy.lightning_module, {})
        missing = states.stored.fill({_MODEL: names, **self._optimizers(states.stored)}, False)
        if missing and self.strategy.lightning_module.strict_loading:
            reason = f"{str(states.stored.path)!r} has no {missing[0]!r}"
            raise Error(ErrorCode.MISMATCH, reason, key=missing[0])

    def on_train_start(self) -> None:
        self.stock("on_train_start")()
        if self._is_mid_epoch:
            self.restore_random()

    def on_train_batch_start(self, *arguments: Any) -> None:
        self._random = None
        self.stock("on_train_batch_start")(*arguments)

    def restore_random(self) -> None:
        """Each start of a data loader draws a seed, and a resumed run may make one that the
        unbroken run did not: within an epoch, or for an epoch that has no batches left."""
        if self._random is not None:
            _random.restore(self._random, self.strategy.root_device)

    def finish_saving(self) -> None:
        if self._has_saved:
            self._has_saved = False
            _writer.finish(self.strategy)

    def teardown(self) -> None:
        self._random = None
        try:
            if self._trainer.interrupted:  # Perhaps on this rank alone.
                _writer.wait()
            else:
                self.finish_saving()
        finally:
            self.stock("teardown")()

    def _pack(self, checkpoint: dict[str, Any]) -> Packed:
        items = dict(checkpoint)
        if _MODEL in items:
            items[_MODEL] = Weights(self.strategy.lightning_module, items[_MODEL])
        optimizers = items.get(_OPTIMIZERS, [])
        if any(isinstance(each, torch.optim.Optimizer) for each in optimizers):
            items |= {f"optimizer_{i}": each for i, each in enumerate(items.pop(_OPTIMIZERS))}
        elif optimizers:
            items[_OPTIMIZERS] = Bulk(optimizers)
        for key in items.keys() & _HYPER_PARAMETERS:
            items[key] = _without_models(items[key])
        if "lr_schedulers" in items:  # Otherwise it has only the weights, and cannot be resumed.
            items[_RANDOM] = _random.states(self.strategy.root_device)
        own = (_LOOPS, _RANDOM, *_HYPER_PARAMETERS)
        state, values = pack(items, self.is_sharded, own)
        compared = {key: x for key, x in values.items() if key not in (*own, _CALLBACKS)}
        compared[f"{_LOOPS}.combined_loader"] = _loader_states(values)
        stock = {each.state_key for each in self._trainer.callbacks if _has_lightnings_state(each)}
        for name, item in values.get(_CALLBACKS, {}).items():
            if name not in stock:
                compared[f"{_CALLBACKS}.{name}"] = item
        return Packed(state, compared)

    def _optimizers(self, stored: Stored) -> dict[str, Any]:
        """The Trainer's optimizers, under the keys that they are stored with."""
        optimizers = list(self.strategy.optimizers)
        if stored.kinds.get(_OPTIMIZERS) == "bulk":
            return {_OPTIMIZERS: optimizers}
        keys = _live_optimizers(stored)
        if keys and len(keys) != len(optimizers):
            reason = f"{str(stored.path)!r} has {len(keys)} optimizers, not {len(optimizers)}"
            raise Error(ErrorCode.MISMATCH, reason, file=str(stored.path))
        return dict(zip(keys, optimizers, strict=False))

    def _load_in_place(self, stored: Stored, with_optimizers: bool) -> None:
        model = self.strategy.lightning_module
        optimizers = self._optimizers(stored) if with_optimizers else {}
        stored.fill({_MODEL: model, **optimizers}, model.strict_loading)

    def _callback_states(self) -> dict[str, Any]:
        callbacks = self._trainer.callbacks
        return {_CALLBACKS: {each.state_key: each.state_dict() for each in callbacks}}

    def _resume(self, checkpoint: dict[str, Any], stored: Stored) -> None:
        self.rotation.resume(self._trainer, checkpoint, stored.path)
        self._is_mid_epoch, states = _is_mid_epoch(checkpoint), checkpoint.pop(_RANDOM, None)
        if not stored.has_other_ranks:
            self._random = states
            self.restore_random()


def read_whole(
    stock: Any, options: Options, source: Any, map_location: Any = None, **others: Any
) -> Any:
    """What `load_from_checkpoint` reads. It is not collective."""
    _writer.wait()
    if not isinstance(source, str | os.PathLike) or not _places.is_for_shardkeep(source):
        return stock(source, map_location=map_location, **others)
    stored = Stored(Checkpointer(SINGLE_PROCESS), _places.full_path(source), 1, options.per_rank)
    unused = (_CALLBACKS, *_ONLY_FOR_FITTING)
    stored.check_ranks(unused)
    left_out = [*_live_optimizers(stored), _RANDOM]
    keys = [key for key in stored.kinds if key not in left_out]
    checkpoint = stored.read(keys, may_stay_opaque=unused, from_any_rank=unused)
    if isinstance(map_location, dict):
        map_location = map_location.get("cpu")
    if isinstance(map_location, str | torch.device):
        weights = checkpoint[_MODEL]
        weights |= {name: x.to(map_location) for name, x in weights.items() if torch.is_tensor(x)}
    return checkpoint
