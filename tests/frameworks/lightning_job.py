"""A small Lightning job with dropout, buffers, a schedule and a loader that can resume."""

import logging
import os
import random

import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import describe, preload
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torchdata.stateful_dataloader import StatefulDataLoader

preload("lightning", "torchdata.stateful_dataloader", "shardkeep.lightning")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

BATCHES = 5  # In an epoch.


def network(width=6):
    layers = [torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.3)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(width, 3))


class Module(lightning.LightningModule):
    def __init__(self, width=6, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.model = network(width)
        self.losses = []

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.model, FSDPModule):
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        is_sharded = isinstance(self.trainer.strategy, ModelParallelStrategy)
        assert {isinstance(each, DTensor) for each in self.parameters()} == {is_sharded}
        self.at_start = snapshot(self, *self.trainer.optimizers)

    def training_step(self, batch, _):
        loss = self.model(batch + random.random() + np.random.rand()).square().mean()
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("score", self.model(batch).square().mean())

    def on_train_end(self):
        self.at_end = snapshot(self, *self.trainer.optimizers)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def snapshot(model, *optimizers):
    """The parameters and the optimizers' states, bit for bit, however they are sharded."""
    states = [
        {name: whole(item) for name, item in optimizer.state.get(parameter, {}).items()}
        for optimizer in optimizers
        for parameter in model.parameters()
    ]
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    return describe([[whole(each) for each in model.parameters()], states, rates])


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def loader(kind=StatefulDataLoader, **options):
    rows = torch.randn(4 * BATCHES, 4, generator=torch.Generator().manual_seed(rank_and_size()[0]))
    return kind(rows, batch_size=4, **options)


def placement():
    """Lightning then takes the ranks as they are, and starts none."""
    rank, size = rank_and_size()
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(rank)
    return {"accelerator": "cpu", "devices": size}


def sharded():
    return ModelParallelStrategy(data_parallel_size=rank_and_size()[1], tensor_parallel_size=1)


def make_trainer(strategy="auto", *callbacks, package=lightning, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(
        strategy=sharded() if strategy == "sharded" else strategy,
        callbacks=list(callbacks),
        use_distributed_sampler=False,
        **(placement() | quiet | {"limit_val_batches": 0} | options),
    )


def every(steps, folder, **options):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=steps, **options)


def fit(strategy, steps, *callbacks, ckpt_path=None, kind=Module, data=loader, **options):
    """A resumed run starts from other weights and seeds, so that it must load them all."""
    torch.manual_seed(1 if ckpt_path else 0)
    module = kind()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank_and_size()[0] + (20 if ckpt_path else 10))
    has_checkpoints = any(isinstance(each, Checkpoint) for each in callbacks)
    trainer = make_trainer(
        strategy, *callbacks, max_steps=steps, enable_checkpointing=has_checkpoints, **options
    )
    trainer.fit(module, data(), loader(), ckpt_path=ckpt_path)
    return module


class AtStep(lightning.Callback):
    """Calls each function when its number of steps has been taken and saved."""

    def __init__(self, functions):
        self.functions = functions

    def on_train_batch_start(self, trainer, *_):
        self.functions.get(trainer.global_step, lambda: None)()


def names_in(folder):
    return sorted(os.listdir(folder))
