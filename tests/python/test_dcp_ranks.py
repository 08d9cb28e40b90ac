"""Programs written for DCP, on real ranks: after shardkeep.dcp.install, and on the way back."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import describe, on_ranks, refusal
from tools import ROOT, convert, entries
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import shardkeep
import shardkeep.dcp


class Model(torch.nn.Module):
    """Its tied weight's first name is not the first in the alphabet."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(11, 6)
        self.inner = torch.nn.Linear(6, 6)
        self.head = torch.nn.Linear(6, 11)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.inner(self.words(tokens)).tanh())


class App:
    """As in PyTorch's tutorial."""

    def __init__(self, seed, flat=False, named=False):
        torch.manual_seed(seed)
        self.model = Model()
        if dist.is_initialized():
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        items = [(n, p) if named else p for n, p in self.model.named_parameters()]
        groups = [{"params": items[:2]}, {"params": items[2:], "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01 * (1 + seed))
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self.options)
        self.scheduler.load_state_dict(state["scheduler"])

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self):
        for _ in range(2):
            self.model(torch.arange(5) + self.scheduler.last_epoch).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def whole(self):
        state = self.state_dict()
        state["scheduler"] = self.scheduler.last_epoch
        return describe(torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, state))


def resumed(path, **options):
    app = App(1, **options)
    dcp.load({"app": app}, checkpoint_id=path)
    return app


def train_save_and_resume(folder):
    dcp.save({"app": App(0).train()}, checkpoint_id=folder / "old")
    shardkeep.dcp.install()
    flat, app = App(0, flat=True).train(), App(0).train()
    dcp.save({"app": flat}, checkpoint_id=folder / "flat")
    saved = app.whole()
    future = dcp.async_save({"app": app}, checkpoint_id=folder / "new")
    unbroken = app.train().whole()
    future.result()
    assert resumed(folder / "old").train().whole() == unbroken
    assert resumed(folder / "new").train().whole() == unbroken
    assert resumed(folder / "flat", flat=True).train().whole() == flat.train().whole()
    native = App(1)
    shardkeep.load({"app": native.objects()}, folder / "new")
    assert native.train().whole() == unbroken
    return saved


def resume_elsewhere(folder):
    shardkeep.dcp.install()
    return [resumed(folder / name).whole() for name in ("old", "new")]


def test_an_unchanged_program_resumes_from_old_and_new_steps_on_any_ranks(tmp_path):
    [saved, _] = on_ranks(2, train_save_and_resume, tmp_path)
    assert on_ranks(3, resume_elsewhere, tmp_path) == [[saved, saved]] * 3
    assert (tmp_path / "old/.metadata").exists()
    assert shardkeep.commit_time(tmp_path / "new")


WHOLE = torch.arange(72.0).view(6, 12)


def custom_shards(scale):
    """WHOLE in each of the forms that DCP takes."""
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, mesh, width = WHOLE * scale, init_device_mesh("cpu", (size,)), 6 // size
    starts = [rank * width, 6 + rank * width]
    parts = [whole[:, start : start + width].clone() for start in starts]
    padded = torch.cat([parts[0], torch.full([6, 1], -1.0), parts[1]], 1)
    padded.global_shape, padded.global_offsets = (6, 12), tuple((0, at) for at in starts)
    padded.local_offsets, padded.local_sizes = ((0, 0), (0, width + 1)), ((6, width),) * 2
    wrapper = LocalShardsWrapper([part.clone() for part in parts], padded.global_offsets)
    wrapped = DTensor.from_local(wrapper, mesh, [Shard(1)], shape=whole.shape, stride=(12, 1))
    legacy = sharded_tensor.empty(
        ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(size)]), 6, 12
    )
    legacy.local_tensor().copy_(whole.chunk(size)[rank])
    return {"fields": padded, "methods": wrapped, "legacy": legacy}


def locals_of(state):
    wrapper = state["methods"].to_local()
    return describe([state["fields"], wrapper.local_shards(), state["legacy"].local_tensor()])


def save_custom_shards(folder):
    dcp.save(custom_shards(1), checkpoint_id=folder / "stock")
    shardkeep.dcp.save(custom_shards(1), checkpoint_id=folder / "ours")
    state = custom_shards(1)
    if dist.get_rank() == 1:
        state["fields"].local_offsets = ((0, 0), (0, 5))
    said = refusal("INVALID_ARGUMENT", shardkeep.dcp.save, state, checkpoint_id=folder / "bad")
    assert "'fields': its shard at [0, 9] should have [6, 3], but has [6, 2]" in said


def load_custom_shards(folder):
    for name in ["stock", "ours"]:
        state = custom_shards(0)
        shardkeep.dcp.load(state, checkpoint_id=folder / name)
        assert locals_of(state) == locals_of(custom_shards(1))
    mesh = init_device_mesh("cpu", (3,))
    state = {"legacy": distribute_tensor(torch.empty(6, 12, device="meta"), mesh, [Shard(1)])}
    shardkeep.dcp.load(state, checkpoint_id=folder / "ours")
    assert state["legacy"].full_tensor().equal(WHOLE)


def test_custom_shards_are_saved_and_resharded(tmp_path):
    on_ranks(2, save_custom_shards, tmp_path)
    wanted = dict.fromkeys(["fields", "legacy", "methods"], WHOLE)
    assert describe(shardkeep.read(tmp_path / "ours")) == describe(wanted)
    on_ranks(3, load_custom_shards, tmp_path)


class Failing:
    def state_dict(self):
        return {"n": 1 // (1 - dist.get_rank())}

    def load_state_dict(self, state):
        pass


def keep_what_differs(folder):
    shardkeep.dcp.install()
    rank = dist.get_rank()

    def state(n):
        own = {"seen": n, "mean": torch.full([2], n), "norm.running_var": torch.ones(2) * n}
        return {"w": torch.ones(2) * bool(n), **own}

    dcp.save(state(rank + 1) | {"loader": {f"rank_{rank}": rank}}, checkpoint_id=folder / "all")
    found = state(0) | {"loader": {f"rank_{2 - rank}": None}}
    with warnings.catch_warnings(action="error"):
        dcp.load(found, checkpoint_id=folder / "all")
    assert describe(found) == describe(state(rank + 1) | {"loader": {f"rank_{2 - rank}": 2 - rank}})

    pair, found = dist.new_group([1, 2]), state(0)
    if rank > 0:
        source = {"checkpoint_id": folder / "all", "process_group": pair}
        assert "mean (and 1 more) differed" in refusal("MISMATCH", dcp.load, found, **source)
        statistics = {"norm.running_var": torch.zeros(2)}
        dcp.load(statistics, **source)
        assert statistics["norm.running_var"].tolist() == [1, 1]
        shardkeep.dcp.install(per_rank="first")
        dcp.load(found, **source)
        assert describe(found) == describe(state(1))
        dcp.async_save({"n": 2}, checkpoint_id=folder / "pair", process_group=pair).result()
    else:
        dcp.save({"n": 1}, checkpoint_id=folder / "alone", no_dist=True)

    large = {"w": torch.full([1 << 15], float(rank))}
    assert "'w'" in refusal("INVALID_ARGUMENT", dcp.save, large, checkpoint_id=folder / "bad")
    for call, items in [
        (dcp.save, {"a": Failing()}),
        (dcp.load, {"x" if rank == 1 else "seen": 0}),
    ]:
        with pytest.raises(dcp.CheckpointException) as raised:
            call(items, checkpoint_id=folder / "all")
        assert list(raised.value.failures) == [1]


def test_what_differs_between_ranks_is_kept_and_one_ranks_fault_is_everyones(tmp_path):
    on_ranks(3, keep_what_differs, tmp_path)
    assert [shardkeep.read(tmp_path / name)["n"] for name in ("alone", "pair")] == [1, 2]


def resume_fsdp1(path):
    shardkeep.dcp.install()

    def trained(seed):
        torch.manual_seed(seed)
        model = FullyShardedDataParallel(torch.nn.Linear(6, 5), device_id=torch.device("cpu"))
        return step(model, torch.optim.Adam(model.parameters()))

    def step(model, optimizer):
        model(torch.ones(6)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    saved, loaded = trained(0), trained(1)
    dcp.save(dict(zip(["model", "optim"], get_state_dict(*saved), strict=True)), checkpoint_id=path)
    weights = get_state_dict(*loaded)[0]
    dcp.load({"model": weights}, checkpoint_id=path)
    moments = dcp.load_sharded_optimizer_state_dict(weights, "optim", dcp.FileSystemReader(path))
    set_state_dict(*loaded, model_state_dict=weights, optim_state_dict=moments["optim"])
    assert step(*saved)[0](torch.ones(6)).equal(step(*loaded)[0](torch.ones(6)))


def test_fsdp1_resumes_by_its_older_recipe(path):
    on_ranks(2, resume_fsdp1, path)
    assert shardkeep.commit_time(path)


def go_back(folder):
    for named in [False, True]:
        app, source = App(0, named=named).train(), folder / f"ours-{named}"
        shardkeep.save({"app": app.objects()}, source)
        if dist.get_rank() == 0:
            convert(source, folder / f"dcp-{named}", "--to", "dcp")
        dist.barrier()
        back = App(1, named=named)
        state = {"app": back.state_dict()}
        lists = describe(state["app"]["optimizer"]["param_groups"][0]["params"])
        dcp.load(state, checkpoint_id=folder / f"dcp-{named}")
        assert describe(state["app"]["optimizer"]["param_groups"][0]["params"]) == lists
        back.load_state_dict(state["app"])
        again = App(1, named=named)
        shardkeep.load({"app": again.objects()}, folder / f"dcp-{named}")
        assert back.train().whole() == app.train().whole() == again.train().whole()


def test_training_goes_on_in_stock_dcp_after_a_conversion(tmp_path):
    on_ranks(2, go_back, tmp_path)


def stepped(modules):
    optimizer = torch.optim.SGD(modules.parameters(), momentum=0.5)
    optimizer.add_param_group({"params": []})
    sum(parameter.sum() * n for n, parameter in enumerate(modules.parameters())).backward()
    optimizer.step()
    return optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_way_back_names_parameters_as_pytorch_would(tmp_path):
    def converted(name, state, *flags):
        shardkeep.save(state, tmp_path / name)
        convert(tmp_path / name, tmp_path / f"{name}-dcp", "--to", "dcp", *flags)
        return shardkeep.read(tmp_path / f"{name}-dcp")["optim"]

    def stock(name, state):
        dcp.save({"optim": state}, checkpoint_id=tmp_path / name)
        return describe(shardkeep.read(tmp_path / name)["optim"])

    parts = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "fedcba"})
    optimizer = stepped(parts)
    named = stock("named", get_state_dict(parts, optimizer)[1])
    assert describe(converted("several", {**parts, "optim": optimizer})) == named
    state = {"model": parts, "optim": optimizer}
    assert describe(converted("filtered", state, "--include", "optim.*")) == named
    assert describe(converted("alone", {"optim": optimizer})) == stock(
        "plain", optimizer.state_dict()
    )
    renamed = converted("renamed", state, "--rename", r"\.f\.=.g.")
    assert renamed["param_groups"][0]["params"][:3] == ["g.weight", "g.bias", "e.weight"]
    assert "optim.state.g.bias.momentum_buffer" in entries(tmp_path / "renamed-dcp")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_way_back_is_open_to_the_first_releases_checkpoints(path):
    source = ROOT / "tests/compatibility/golden/v1/python"
    said = convert(source, path, "--to", "dcp", "--include", "optimizer.*").stderr
    assert "did not note the order" in said
    model = torch.nn.Linear(2, 3)
    groups = [{"params": [model.weight]}, {"params": [model.bias]}]
    optimizer = torch.optim.SGD(groups, momentum=0.1)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"optimizer": moments}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [3, 3, 3]
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.5]
