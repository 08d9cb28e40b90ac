"""What the strategy of a Trainer does in place of its own saving and loading."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode
from shardkeep.lightning import _files, _random, _writer
from shardkeep.lightning._contents import Bulk, Stored, Weights, is_stored_live, pack
from shardkeep.lightning._files import PathLike
from shardkeep.lightning._hook import Hook
from shardkeep.lightning._rotation import Rotation

_MODEL = "state_dict"
_OPTIMIZERS = "optimizer_states"
_RANKS = "shardkeep_ranks"
_RANDOM = "shardkeep_random"
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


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


class TrainerHook(Hook):
    """With a model that is whole on each rank, Lightning gets the dict that it saved, and all its
    hooks can change that. A sharded model is loaded in place, as Lightning does it."""

    METHODS = (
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

    def __init__(self, trainer: Any, is_sharded: bool, background: bool) -> None:
        super().__init__(trainer, is_sharded, background)
        self.rotation = Rotation(self.strategy)
        self._trainer = trainer
        self._has_saved = False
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
            background = self.background and self.rotation.is_saving
            self._has_saved = True
            _writer.save(self.strategy, lambda: self._pack(checkpoint), filepath, background)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        self.rotation.remove(filepath)

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> Any:
        path = _writer.find(self.strategy, checkpoint_path)
        if path is None:
            return self.stock("load_checkpoint")(checkpoint_path, weights_only=weights_only)
        stored = Stored(_writer.checkpointer_of(self.strategy), path)
        is_fitting = self._trainer.state.fn == "fit"
        left_out = _live_optimizers(stored)
        is_in_place = self.is_sharded or _MODEL in stored.subclasses
        if is_in_place:
            self._load_in_place(stored, with_optimizers=self.is_sharded and is_fitting)
            left_out += [_MODEL, _OPTIMIZERS] if self.is_sharded else [_MODEL]
        keys = [key for key in stored.kinds if key not in left_out]
        checkpoint = stored.read(keys, self._callback_states, _HYPER_PARAMETERS)
        if is_in_place:
            checkpoint[_MODEL] = self.strategy.lightning_module.state_dict()
        if not self.is_sharded and _live_optimizers(stored):
            checkpoint[_OPTIMIZERS] = _LiveOptimizers(stored)
        if is_fitting:
            self._resume(checkpoint, path)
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

    def _pack(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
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
            items[_RANKS] = self.strategy.world_size
            items[_RANDOM] = _random.states(self.strategy.root_device)
        return pack(items, self.is_sharded, own=("loops", _RANDOM, *_HYPER_PARAMETERS))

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
        return {"callbacks": {each.state_key: each.state_dict() for each in callbacks}}

    def _resume(self, checkpoint: dict[str, Any], path: Path) -> None:
        self.rotation.resume(self._trainer, checkpoint, path)
        ranks, states = checkpoint.pop(_RANKS, None), checkpoint.pop(_RANDOM, None)
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        progress = loop.get("epoch_loop.batch_progress", {})
        self._is_mid_epoch = not progress.get("is_last_batch", True)
        if ranks == self.strategy.world_size:
            self._random = states
            self.restore_random()
        elif ranks and self._is_mid_epoch and loop["state_dict"].get("combined_loader"):
            warnings.warn(
                f"{str(path)!r} was saved on {ranks} ranks, so every data loader gets the first "
                "one's state, and this epoch may repeat or skip samples",
                stacklevel=1,
            )


def read_whole(stock: Any, source: Any, map_location: Any = None, **options: Any) -> Any:
    """What `load_from_checkpoint` reads. It is not collective."""
    _writer.wait()
    if not isinstance(source, str | os.PathLike) or not _files.is_for_shardkeep(source):
        return stock(source, map_location=map_location, **options)
    stored = Stored(Checkpointer(SINGLE_PROCESS), _files.local_path(source))
    left_out = [*_live_optimizers(stored), _RANKS, _RANDOM]
    keys = [key for key in stored.kinds if key not in left_out]
    checkpoint = stored.read(keys, may_stay_opaque=("callbacks", "loops", "lr_schedulers"))
    if isinstance(map_location, dict):
        map_location = map_location.get("cpu")
    if isinstance(map_location, str | torch.device):
        weights = checkpoint[_MODEL]
        weights |= {name: x.to(map_location) for name, x in weights.items() if torch.is_tensor(x)}
    return checkpoint
