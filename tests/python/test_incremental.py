"""A Manager's incremental saves of a model with a frozen base."""

import torch
import torch.distributed as dist
from ranks import describe, on_ranks
from tools import convert, inspect
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import shardkeep


def make_job(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 64))
    model[0].requires_grad_(False)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}


def weights(model):
    return describe({name: each.full_tensor() for name, each in model.state_dict().items()})


def train(root):
    state, manager = make_job(0), shardkeep.Manager(root, keep=2, incremental=True)
    written = []
    for step in range(1, 5):
        state["model"](torch.randn(2, 1024)).sum().backward()
        state["optimizer"].step()
        if step == 4:  # PyTorch counts no write through `.data`.
            state["model"][0].weight.to_local().data[-1, -1] += 1
        own = {"step": step, "random": torch.get_rng_state()[:8] + dist.get_rank()}
        written.append(manager.save_async(step, state | own, lazy=step == 3).wait().bytes)
    return written, weights(state["model"])


def resume(root):
    state = make_job(1)
    assert shardkeep.Manager(root).restore(state) == 4
    return weights(state["model"])


def test_a_frozen_base_is_written_once_and_the_steps_serve_like_any_others(tmp_path):
    ranks = on_ranks(2, train, tmp_path / "run")
    trained, frozen = 3 * 4 * 64 * 1025, 4 * 1024 * 1024
    _, second, third, fourth = map(sum, zip(*(written for written, _ in ranks), strict=True))
    assert trained <= max(second, third) <= 1.02 * trained
    assert fourth >= trained + frozen
    assert on_ranks(3, resume, tmp_path / "run") == [ranks[0][1]] * 3
    assert inspect("verify", tmp_path / "run/step-3").stdout.startswith("ok")
    convert(tmp_path / "run/step-3", tmp_path / "copy")
    inspect("diff", tmp_path / "run/step-3", tmp_path / "copy")
