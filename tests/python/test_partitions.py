"""FSDP1, ShardedTensor and ZeroRedundancyOptimizer, whose ranks each have a part of the state."""

import copy
import itertools
import math
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import describe, on_ranks, refusal
from torch import nn, optim
from torch.distributed._shard import sharded_tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep

WIDE = 7001  # So that a lazy save leaves a shard of that layer for later.


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        self.up, self.again = nn.Linear(5, WIDE, bias=False), nn.Linear(5, WIDE)
        self.again.weight = self.up.weight
        self.scale = nn.Parameter(torch.rand(1))
        self.register_buffer("shift", torch.rand(WIDE))
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        hidden = self.convolution(images).flatten(1)
        for block in self.blocks:
            hidden = block(hidden)
        return (self.up(hidden) + self.again(hidden) + self.shift) * self.scale

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def fsdp(model, **options):
    policy = ModuleWrapPolicy([nn.Sequential])
    model = FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    return model, optim.AdamW(model.parameters(), 0.01)


def with_hook(model):
    model.register_load_state_dict_pre_hook(lambda *arguments: None)
    return model


def recomputed(model):
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    return model


LAYOUTS = {
    "plain": lambda model: (model, optim.AdamW(model.parameters(), 0.01)),
    "flat": fsdp,
    "originals": lambda model: fsdp(recomputed(model), use_orig_params=True),
    "gradients only": lambda model: fsdp(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "not sharded": lambda model: fsdp(
        model.to(memory_format=torch.contiguous_format),  # Or FSDP scrambles the gradients.
        sharding_strategy=ShardingStrategy.NO_SHARD,
        use_orig_params=True,
    ),
    "hooked": lambda model: fsdp(with_hook(model)),
    "zero": lambda model: (
        model,
        ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=0.01),
    ),
}


def start(layout, seed):
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    model, optimizer = LAYOUTS[layout](Network())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


IMAGES = torch.linspace(-1, 1, 24).view(2, 3, 2, 2)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](IMAGES).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    with torch.no_grad():  # FSDP then keeps the weights that it has gathered.
        return state["model"](IMAGES)


def save_and_resume(folder):
    for layout in LAYOUTS:
        used, fresh = start(layout, 0), start(layout, 1)
        train(used, 2)
        shardkeep.save(used, folder / layout)
        saving = shardkeep.save_async(used, folder / f"{layout} lazily", lazy=True)
        expected = train(used, 1)
        saving.wait()
        for state, name in [(fresh, layout), (used, f"{layout} lazily")]:
            report = shardkeep.load(state, folder / name)
            assert (report.missing, report.unused) == ([], [])
            assert torch.equal(train(state, 1), expected), name
            assert state["model"].calls == 5
    return expected


def load_into_other_layouts(folder, expected):
    names = list(LAYOUTS)
    for source, layout in zip(names, names[2:] + names[:2], strict=True):
        state = start(layout, 2)
        shardkeep.load(state, folder / source)
        shardkeep.save(state, folder / f"{source} again")
        torch.testing.assert_close(train(state, 1), expected)


def test_each_layout_resumes_exactly_and_loads_into_another_on_more_ranks(tmp_path):
    expected = on_ranks(2, save_and_resume, tmp_path)[0]
    on_ranks(3, load_into_other_layouts, tmp_path, expected)
    plain = shardkeep.read(tmp_path / "plain")
    for layout in LAYOUTS:
        stored = shardkeep.read(tmp_path / layout)
        assert describe(shardkeep.read(tmp_path / f"{layout} again")) == describe(stored), layout
        torch.testing.assert_close(stored["model"], plain["model"])
        torch.testing.assert_close(stored["optimizer"]["state"], plain["optimizer"]["state"])


def state_dicts(state):
    return dict(zip("mo", get_state_dict(state["model"], state["optimizer"]), strict=True))


def cross_with_dcp(folder):
    def make(seed, **options):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.Linear(5, 1))
        model, optimizer = fsdp(layers, **options)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    used, by_dicts, by_objects = map(make, range(3))
    train(used, 2)
    assert isinstance(state_dicts(used)["m"]["1.weight"], sharded_tensor.ShardedTensor)
    shardkeep.save(state_dicts(used), folder / "dicts")
    dcp.save(state_dicts(used), checkpoint_id=folder / "dcp")
    shardkeep.load(loaded := state_dicts(by_dicts), folder / "dicts")
    set_state_dict(
        by_dicts["model"],
        by_dicts["optimizer"],
        model_state_dict=loaded["m"],
        optim_state_dict=loaded["o"],
    )
    shardkeep.load({"m": by_objects["model"], "o": by_objects["optimizer"]}, folder / "dcp")
    expected = train(used, 2)
    assert torch.equal(train(by_dicts, 2), expected)
    assert torch.equal(train(by_objects, 2), expected)
    options = {"mixed_precision": MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)}
    used, fresh = (make(seed, **options) for seed in range(2))
    for state in (used, fresh):
        train(state, 1)
    shardkeep.save(used, folder / "mixed")
    assert shardkeep.load(fresh, folder / "mixed").cast == []
    assert shardkeep.inspect(folder / "mixed").tensors["model.1.weight"].dtype == torch.float32
    assert torch.equal(train(fresh, 1), train(used, 1))
    alone = {"o": used["optimizer"]}
    assert "FSDP module" in refusal("UNSUPPORTED", shardkeep.save, alone, folder / "no")


def use_sharded_tensors(folder):
    whole = torch.arange(24.0).view(4, 6)

    def columns(source, starts):
        """The first rank has all the shards."""
        shards = [
            sharded_tensor.Shard.from_tensor_and_offsets(source[:, a:b].clone(), [0, a], 0)
            for a, b in itertools.pairwise(starts)
            if dist.get_rank() == 0
        ]
        return sharded_tensor.init_from_local_shards(shards, 4, 6)

    shardkeep.save({"w": columns(whole, [0, 1, 6])}, folder / "columns")
    fresh = columns(whole * 0, [0, 2, 4, 6])
    shardkeep.load(shardkeep.FlatState(w=fresh), folder / "columns")
    gathered = shardkeep.gather(fresh)
    assert gathered is None or torch.equal(gathered, whole)


def use_zero_by_position(folder):
    def make():
        layers = nn.Sequential(nn.Linear(2, 9), nn.Linear(9, 1))
        groups = [{"params": [layers[0].weight], "lr": 0.5}, {"params": layers[1].parameters()}]
        return layers, ZeroRedundancyOptimizer(groups, optim.Adam, parameters_as_bucket_view=True)

    layers, used = make()
    sum(weights.sum() * math.pi**n for n, weights in enumerate(layers.parameters())).backward()
    used.step()
    used.param_groups[1]["lr"] = 0.25  # Its local optimizer hears of that at the next step.
    shardkeep.save({"o": used}, folder / "parts")
    used.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save({"o": copy.deepcopy(used.state_dict())}, folder / "consolidated.pt")
    dist.barrier()
    for name in ("parts", "consolidated.pt"):
        _, fresh = make()
        shardkeep.load({"o": fresh}, folder / name)
        assert describe(fresh.optim.state_dict()["state"]) == describe(
            used.optim.state_dict()["state"]
        )
        assert [group["lr"] for group in fresh.param_groups] == [0.5, 0.25]
    hidden = ZeroRedundancyOptimizer(layers.parameters(), optim.Adam, overlap_with_ddp=True)
    assert "overlap_with_ddp" in refusal(
        "UNSUPPORTED", shardkeep.save, {"o": hidden}, folder / "no"
    )


def use_other_forms(folder):
    warnings.simplefilter("ignore")
    for check in (cross_with_dcp, use_sharded_tensors, use_zero_by_position):
        check(folder)


def test_the_state_dicts_of_these_cross_with_their_objects(tmp_path):
    on_ranks(2, use_other_forms, tmp_path)
