"""The state dicts of real FSDP jobs, saved by each rank under the names that verl gives them."""

import shutil

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from tools import convert, inspect
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardkeep


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(13, 7), nn.Linear(7, 1), nn.Linear(1, 7), nn.Linear(7, 13))
    model[3].weight = model[0].weight
    model.register_buffer("counts", torch.arange(3))
    return model


def save_own(folder, **states):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, state in states.items():
        name = f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
        torch.save(state, folder / name)


def whole(item):
    if isinstance(item, dict):
        return {key: whole(part) for key, part in item.items()}
    return item.full_tensor() if isinstance(item, DTensor) else item


def train(model, folder):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (1, 2):
        model(torch.arange(5) + dist.get_rank()).sum().backward()
        optimizer.step()
        extra = {"lr_scheduler": {"last_epoch": step}, "rng": torch.tensor([dist.get_rank()])}
        actor = folder / f"global_step_{step}/actor"
        save_own(actor, model=model.state_dict(), optim=optimizer.state_dict(), extra_state=extra)
    (folder / "latest_checkpointed_iteration.txt").write_text("2")
    return optimizer


def save_all(top):
    expected = {}
    for name, shape in {"fsdp2": (4,), "hsdp": (2, 2)}.items():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
        model = fully_shard(make_model(), mesh=mesh)
        optimizer = train(model, top / name)
        expected[name] = [whole(dict(model.state_dict())), whole(optimizer.state_dict()["state"])]

    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    train(model, top / "fsdp1")
    with FullyShardedDataParallel.summon_full_params(model):
        expected["fsdp1"] = {key: item.clone() for key, item in model.module.named_parameters()}

    cube = torch.arange(105.0).view(3, 7, 5)
    cuts = [[Shard(1), Shard(1)], [Shard(2), Shard(0)], [Shard(1), Replicate()]]
    odd = {str(number): distribute_tensor(cube, mesh, cut) for number, cut in enumerate(cuts)}
    odd["partial"] = DTensor.from_local(cube, mesh, [Partial(), Replicate()])
    odd["own"] = torch.tensor([dist.get_rank()])
    save_own(top / "odd", model=odd)
    return {name: describe(state) for name, state in expected.items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("verl")
    return top, on_ranks(4, save_all, top)[0]


@pytest.mark.parametrize("setup", ["fsdp2", "hsdp"])
def test_the_model_the_optimizer_and_each_ranks_own_state_come_back(saved, setup):
    found = shardkeep.read(saved[0] / setup / "global_step_2/actor")
    optimizer, extra = found.pop("optimizer"), found.pop("extra_state")
    assert describe([found, optimizer["state"]]) == saved[1][setup]
    assert optimizer["param_groups"][0]["lr"] == 0.001
    assert [extra[rank]["rng"].item() for rank in range(4)] == [0, 1, 2, 3]


def test_fsdp1s_flat_optimizer_is_left_out_with_a_note(saved):
    assert "the optimizer is left out" in inspect("verify", saved[0] / "fsdp1").stderr
    found = shardkeep.read(saved[0] / "fsdp1/global_step_2/actor")
    assert "optimizer" not in found
    for name in ["3.weight", "counts", "extra_state"]:
        del found[name]
    assert describe(found) == saved[1]["fsdp1"]


def test_any_cuts_are_joined_and_what_cannot_be_is_an_error_that_spares_the_rest(saved):
    folder = saved[0] / "odd"
    for tensor in shardkeep.read(folder, include=["[012]"]).values():
        assert torch.equal(tensor, torch.arange(105.0).view(3, 7, 5))
    assert "Partial" in refusal("UNSUPPORTED", shardkeep.read, folder, include=["partial"])
    message = refusal("MISMATCH", shardkeep.read, folder, include=["own"])
    assert "rank_0.pt" in message
    assert "rank_1.pt" in message


def test_a_run_is_exported_with_its_configuration(saved, tmp_path):
    run = shutil.copytree(saved[0] / "fsdp2", tmp_path / "run")
    companions = run / "global_step_2/actor/huggingface"
    companions.mkdir()
    for name in ["config.json", "tokenizer.json"]:
        (companions / name).write_text("{}")
    torch.save({}, run / "global_step_2/data.pt")
    convert(run, tmp_path / "out", "--to", "safetensors")
    names = sorted(file.name for file in (tmp_path / "out").iterdir())
    assert names == ["config.json", "model.safetensors", "tokenizer.json"]
    make_model().load_state_dict(shardkeep.read(tmp_path / "out"))


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_file_that_is_missing_or_from_another_save_is_named(saved, tmp_path, kind):
    run = shutil.copytree(saved[0] / "fsdp2", tmp_path / "run")
    file = run / f"global_step_2/actor/{kind}_world_size_4_rank_3.pt"
    file.unlink()
    assert f"lacks '{file.name}'" in refusal("CORRUPT", shardkeep.read, file.parent)
    # A model's file does not say which step it is of, but it does show its job's mesh.
    other = saved[0] / "hsdp/global_step_2" if kind == "model" else run / "global_step_1"
    shutil.copy(other / "actor" / file.name, file)
    assert file.name in inspect("list", run, status=1).stderr
