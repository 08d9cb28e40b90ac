"""A module's load hooks are given what is stored, as by load_state_dict."""

import collections

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import shardkeep

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


def apart():
    layers = collections.OrderedDict(q=nn.Linear(4, 3), k=nn.Linear(4, 2), out=nn.Linear(5, 4))
    return nn.Sequential(layers)


class Fused(nn.Module):
    """It had a layer each for q and k, and no gain."""

    def __init__(self):
        super().__init__()
        self.qk, self.out = nn.Linear(4, 5), nn.Linear(5, 4)
        self.gain = nn.Parameter(torch.rand(4))

    def _load_from_state_dict(self, state, prefix, *rest):
        for kind in ("weight", "bias"):
            if f"{prefix}q.{kind}" in state:
                parts = [state.pop(f"{prefix}{name}.{kind}") for name in "qk"]
                state[f"{prefix}qk.{kind}"] = torch.cat(parts)
        state.setdefault(f"{prefix}gain", torch.ones(4))
        super()._load_from_state_dict(state, prefix, *rest)


class Swapped(nn.Module):
    """Its version 3 has transposed one weight, and exchanged the two."""

    _version = 3

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        a, b = f"{prefix}a.weight", f"{prefix}b.weight"
        if metadata.get("version", 1) < 3:
            state[a], state[b] = state[b], state[a].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Unswapped(Swapped):
    _version = 2


class Renaming(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({name.replace("0.", ""): item for name, item in state.items()})


def reshaping():
    def add_axis(module, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].reshape(module.weight.shape)

    layer = nn.Conv1d(3, 2, 1)
    layer.register_load_state_dict_pre_hook(add_axis)
    return layer


def without_a_count():
    norm = nn.BatchNorm1d(2)
    norm.running_mean += 1
    return {name: item for name, item in norm.state_dict().items() if "tracked" not in name}


CHANGES = {
    "fused": (apart, Fused),
    "unchanged": (Swapped, Swapped),
    "version": (Unswapped, Swapped),
    "shape": (lambda: nn.Linear(3, 2), reshaping),
    "weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    ),
}
WRAPPERS = {
    "alone": lambda layer: layer,
    "inside": lambda layer: nn.Sequential(nn.Linear(1, 1), layer),
    "wrapped": lambda layer: nn.DataParallel(nn.Sequential(checkpoint_wrapper(layer))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("change", CHANGES)
def test_an_old_checkpoint_loads_as_by_load_state_dict(path, change, wrapper):
    make_old, make_new = CHANGES[change]
    old, expected, fresh = make_old(), make_new(), make_new()
    expected.load_state_dict(old.state_dict())
    shardkeep.save({"m": WRAPPERS[wrapper](old)}, path)
    report = shardkeep.load({"m": WRAPPERS[wrapper](fresh)}, path)
    assert (report.missing, report.unused) == ([], [])
    assert describe(fresh.state_dict()) == describe(expected.state_dict())


def test_a_load_state_dict_of_the_programs_own_sees_old_keys(path):
    old, fresh = nn.Sequential(nn.Linear(2, 2)), Renaming(2, 2)
    torch.save(old.state_dict(), path)
    shardkeep.load(fresh, path)
    assert describe(fresh.state_dict()) == describe(old[0].state_dict())


def test_batch_norm_takes_weights_from_before_it_counted(path):
    torch.save(without_a_count(), path)
    shardkeep.load(norm := nn.BatchNorm1d(2), path)
    assert norm.running_mean.tolist() == [1, 1]


def test_what_the_hooks_leave_over_is_an_error_or_is_reported(tmp_path):
    old = apart()
    old.v, old.out.bias = nn.Linear(1, 1, bias=False), None
    manager = shardkeep.Manager(tmp_path)
    manager.save(1, {"m": old})
    message = refusal("MISMATCH", shardkeep.load, {"m": Fused()}, manager.path_of(1))
    assert "'m.out.bias' is not stored; 'm.v.weight' is stored, but" in message
    manager.restore({"m": Fused()}, strict=False)
    report = shardkeep.load({"m": Fused()}, manager.path_of(1), strict=False)
    for each in (report, manager.last_restore):
        assert (each.missing, each.unused) == (["m.out.bias"], ["m.v.weight"])


def test_a_difference_beyond_the_reach_of_any_hook_is_refused_before_anything_changes(path):
    shardkeep.save(nn.Sequential(apart(), nn.Linear(2, 2)), path)
    model = nn.Sequential(Fused(), nn.Linear(2, 2, bias=False))
    before = describe(model.state_dict())
    assert "'1.bias' is stored" in refusal("MISMATCH", shardkeep.load, model, path)
    assert describe(model.state_dict()) == before


class Counting(nn.Linear):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


def load_on_ranks(folder):
    torch.manual_seed(0)
    old, expected, fresh = apart(), Fused(), Fused()
    expected.load_state_dict(old.state_dict())
    shardkeep.save(fully_shard(old), folder / "sharded")
    shardkeep.load(fully_shard(fresh), folder / "sharded")
    whole = {name: weights.full_tensor() for name, weights in fresh.state_dict().items()}
    assert describe(whole) == describe(dict(expected.state_dict()))

    def stage():
        model = nn.ModuleDict({f"layer{dist.get_rank()}": Counting(2, 2)})
        model.register_load_state_dict_pre_hook(lambda *arguments: None)
        return model

    saved, loaded = stage(), stage()
    shardkeep.save(saved, folder / "stages")
    shardkeep.load(loaded, folder / "stages")
    assert describe(loaded.state_dict()) == describe(saved.state_dict())


def test_hooks_upgrade_a_sharded_model_and_see_nothing_of_other_stages(tmp_path):
    on_ranks(2, load_on_ranks, tmp_path)
