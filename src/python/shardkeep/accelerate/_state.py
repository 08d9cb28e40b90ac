"""What an Accelerator's checkpoint holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from shardkeep import Error, ErrorCode, PerRank
from shardkeep.accelerate import _loaders
from shardkeep.accelerate._random import random_state, set_random_state
from shardkeep.accelerate._saver import Saver


class Prepared(NamedTuple):
    """What the program has handed to an Accelerator."""

    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    objects: list[Any]
    loaders: list[Any]

    def by_key(self, with_models: bool) -> dict[str, Any]:
        """Each has a top-level key, so that a load may leave some out: "model", "model-1"..."""
        lists = {
            "model": self.models if with_models else [],
            "optimizer": self.optimizers,
            "scheduler": self.schedulers,
            "custom": self.objects,
        }
        return {
            f"{name}-{index}" if index else name: item
            for name, items in lists.items()
            for index, item in enumerate(items)
        }


def state_to_save(accelerator: Any, prepared: Prepared, with_models: bool) -> dict[str, Any]:
    return prepared.by_key(with_models) | {
        "accelerator": {
            "ranks": accelerator.num_processes,
            "step": accelerator.step,
            "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
            "has_models": with_models,
            "custom_objects": len(prepared.objects),
        },
        "loaders": PerRank([_loaders.state_of(loader) for loader in prepared.loaders]),
        "random": PerRank(random_state(accelerator.device)),
    }


def load(
    saver: Saver,
    accelerator: Any,
    prepared: Prepared,
    folder: Path,
    *,
    needs_models: bool,
    strict: bool,
    exact_samples: bool,
) -> None:
    """Collective. What does not fit is found before anything changes."""
    checkpointer = saver.checkpointer(accelerator)
    shared: dict[str, Any] = {"accelerator": None}
    saver.load(accelerator, shared, folder)
    own = {"loaders": PerRank(), "random": PerRank()}
    checkpointer.load(own, folder, per_rank="first")  # All ranks draw one order of the samples.
    saved, action = shared["accelerator"], f"load {str(folder)!r}"
    has_same_ranks = saved["ranks"] == accelerator.num_processes

    def match_loaders() -> list[tuple[Any, dict[str, Any]]]:
        if saved["custom_objects"] != len(prepared.objects):
            raise Error(
                ErrorCode.MISMATCH,
                f"it has {saved['custom_objects']} objects of register_for_checkpointing, and "
                f"{len(prepared.objects)} are registered",
            )
        return [
            (loader, _loaders.to_resume(loader, state, has_same_ranks, exact_samples))
            for loader, state in zip(prepared.loaders, own["loaders"].value, strict=False)
        ]

    def restore_the_rest() -> None:
        accelerator.step = saved["step"]
        if accelerator.scaler is not None and saved["scaler"]:
            accelerator.scaler.load_state_dict(saved["scaler"])
        for loader, state in loaders:
            _loaders.restore(loader, state, exact_samples)
        if has_same_ranks:  # One rank's on all would give them the same dropout and noise.
            set_random_state(own["random"].value, accelerator.device)

    loaders = checkpointer.agree(action, match_loaders)
    if state := prepared.by_key(needs_models or saved["has_models"]):
        saver.load(accelerator, state, folder, strict=strict)
    checkpointer.agree(action, restore_the_rest)
