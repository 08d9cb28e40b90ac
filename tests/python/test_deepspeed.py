"""DeepSpeed's engine, whose state_dict leaves out its optimizer and its master weights."""

import os

import torch
from ranks import describe, on_ranks, refusal
from torch import nn

import shardkeep


def use_engines(folder):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.

    def start(model, stage=None):
        config = {"train_batch_size": 1, "zero_optimization": {"stage": stage or 0}}
        optimizer = None if stage is None else torch.optim.Adam(model.parameters())
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    saved = start(nn.Linear(4, 4), 2)
    saved.backward(saved(torch.ones(1, 4)).sum())
    saved.step()
    shardkeep.save({"x": saved.module}, folder / "weights")
    for item in (start(nn.Linear(4, 4), 0), saved, saved.optimizer):
        for call, name in [(shardkeep.save, "new"), (shardkeep.load, "weights")]:
            message = refusal("UNSUPPORTED", call, {"x": item}, folder / name)
            assert "'x': DeepSpeed" in message
            assert "save_checkpoint" in message
    served, model = start(nn.Linear(4, 4)), nn.Linear(4, 4)
    for item in (served, model):  # The first has no optimizer to lose.
        shardkeep.load({"x": item}, folder / "weights")
    for engine in (served, start(model, 2)):
        assert describe(engine.module.state_dict()) == describe(saved.module.state_dict())


def test_an_engine_that_trains_is_refused_and_its_weights_alone_are_not(tmp_path):
    on_ranks(1, use_engines, tmp_path)
