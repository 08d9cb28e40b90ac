"""Times the hooks for Lightning and torchtitan against a direct call, and against their own saves.

Usage: torchrun --standalone --nproc-per-node 2 benchmarks/lightning_and_titan.py
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer as titan
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

import shardkeep.lightning
import shardkeep.torchtitan
import stalls

WIDTH = 1024  # A layer and its two moments take 12 MiB.


def trained_model(mib: int) -> Any:
    """Sharded, and with gradients, so that one step fills an optimizer."""
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(mib // 12)))
    fully_shard(model)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def placement() -> dict[str, Any]:
    return {"accelerator": "cpu", "devices": dist.get_world_size()}


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def configure_model(self) -> None:
        """It is sharded already."""

    def configure_optimizers(self) -> Any:
        return self.optimizer

    def training_step(self) -> None:
        """The Trainer takes no step."""


def trainer_saver(model: Any, optimizer: Any) -> stalls.Saver:
    """Saves as ModelCheckpoint does when a step is due."""
    callback = ModelCheckpoint()
    strategy = ModelParallelStrategy(dist.get_world_size(), 1)
    quiet = {"logger": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        strategy=strategy, callbacks=[callback], max_epochs=0, **placement(), **quiet
    )
    trainer.fit(Module(model, optimizer), [0])
    return stalls.Saver(
        lambda folder: callback._save_checkpoint(trainer, str(folder)), shardkeep.lightning.wait
    )


def fabric_saver(model: Any, optimizer: Any) -> stalls.Saver:
    strategy = FabricStrategy(lambda module, _: module, dist.get_world_size(), 1)
    fabric = lightning.Fabric(strategy=strategy, **placement())
    fabric.launch()
    state = {"model": model, "optimizer": optimizer}
    return stalls.Saver(lambda folder: fabric.save(folder, state), shardkeep.lightning.wait)


def compare_lightning(arguments: argparse.Namespace, model: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    direct = stalls.direct({"model": model, "optimizer": optimizer})
    for title, make in (("Lightning's Trainer", trainer_saver), ("Fabric", fabric_saver)):
        stock = make(model, optimizer)
        shardkeep.lightning.install()
        stalls.compare(title, arguments, direct=direct, hook=make(model, optimizer), stock=stock)
        shardkeep.lightning.uninstall()


def titan_saver(config: Any, model: Any, optimizers: Any) -> stalls.Saver:
    schedule = LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=1000)
    parts = {"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedule}
    manager = config.build(**parts, ema=None, extra_states={}, sd_adapter=None)

    def save(folder: Path) -> None:
        manager.folder = str(folder)
        manager.save(config.interval)

    return stalls.Saver(save, manager.maybe_wait_for_saving)


def compare_titan(arguments: argparse.Namespace, model: Any) -> None:
    adam = AdamW.Config(pattern=".*", fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    optimizers.step()
    direct = stalls.direct({"model": model, "optimizer": optimizers})
    hook = titan_saver(shardkeep.torchtitan.CheckpointManager.Config(), model, optimizers)
    for mode in ("disabled", "async"):
        stock = titan_saver(titan.CheckpointManager.Config(async_mode=mode), model, optimizers)
        title = f"torchtitan, its own with async_mode={mode}"
        stalls.compare(title, arguments, direct=direct, hook=hook, stock=stock)


def main() -> None:
    arguments = stalls.parse_arguments(__doc__)
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo")
    compare_lightning(arguments, trained_model(arguments.mib))
    compare_titan(arguments, trained_model(arguments.mib))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
