"""State that differs between ranks, although nothing says so."""

import random

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from tools import convert, inspect, read
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep


def miscellany(rank):
    return {
        "same": {"step": 7, "w": torch.ones(3)},
        "rng": torch.Generator().manual_seed(rank).get_state(),
        "loss": rank / 2,
        "seen": torch.arange(rank * 3),
        "best": None if rank == 1 else torch.tensor(rank + 0.5),
        "scores": {f"sample {rank} {i}": i for i in range(255 + rank)},
        "metrics": {"accuracy": 0.5} if rank == 0 else None,
        "recent": [torch.full([2], rank)] * (rank + 1),
        "array": torch.full([2], rank).numpy(),
    } | ({"odd": rank} if rank else {})


def save_miscellany(path):
    state = miscellany(dist.get_rank())
    for lazy in (False, True):  # The second reuses both plans.
        assert shardkeep.save_async(state, path, lazy=lazy, overwrite=True).wait().warnings == []
    loaded = dict.fromkeys(state)
    assert shardkeep.load(loaded, path).unused == []
    assert describe(loaded) == describe(state)

    own = torch.zeros_like(state["rng"])
    wanted = {"rng": own, "scores": {}, "loss": shardkeep.PerRank(), "recent": []}
    shardkeep.load(wanted, path)
    assert torch.equal(own, state["rng"])
    assert (wanted["scores"], wanted["loss"].value) == (state["scores"], state["loss"])
    assert describe(wanted["recent"]) == describe(state["recent"])
    message = refusal(
        "MISMATCH", shardkeep.load, {"rng": own.zero_(), "seen": torch.arange(3)}, path
    )
    assert ("'seen'" in message, own.any()) == (True, False)
    assert "'odd'" in refusal("MISMATCH", shardkeep.load, {"odd": 0}, path)


def load_miscellany_on_fewer(path):
    first = miscellany(0)
    for key in ["rng", "loss", "seen", "best", "scores", "recent"]:
        message = refusal("MISMATCH", shardkeep.load, {key: None}, path)
        assert f"'{key}'" in message
        assert "per_rank" in message
    state = dict.fromkeys([*first, "odd"])
    shardkeep.load(state, path, per_rank="first")
    assert describe(state) == describe(first | {"odd": 1})

    state = {"same": None, "loss": "old", "rng": torch.zeros(1), "scores": None, "seen": None}
    report = shardkeep.load(state, path, per_rank="own_or_skip")
    assert report.missing == ["loss", "rng", "seen"]
    assert describe(state) == describe(
        {"same": first["same"], "loss": "old", "rng": torch.zeros(1), "scores": None, "seen": None}
    )
    state = {"loss": shardkeep.PerRank(), "odd": None}
    shardkeep.load(state, path, per_rank="all")
    assert (state["loss"].value, state["odd"].value) == ([0, 0.5, 1], [None, 1, 2])


def test_each_rank_gets_its_own_back_and_other_numbers_of_ranks_must_choose(path):
    on_ranks(3, save_miscellany, path)
    on_ranks(2, load_miscellany_on_fewer, path)
    stored = shardkeep.read(path)
    assert describe(stored["seen"].value) == describe([torch.arange(3 * r) for r in range(3)])
    assert (len(stored["scores"]), stored["metrics"]) == (255 + 256 + 257, {"accuracy": 0.5})
    inspect("verify", path)


def random_tree(rng, rank, depth=0):
    """Each choice is the same on all ranks, or else this rank's own."""
    seed = rng.random()
    rng = random.Random(seed + (rank if depth and rng.random() < 0.25 else 0))
    kind = rng.randrange(6 if depth < 3 else 3) if depth else 3
    if kind == 0:
        return rng.choice([None, 1, 2.5, "text"])
    if kind < 3:
        return torch.tensor([rng.random() for _ in range(rng.randrange(3))])
    parts = [random_tree(rng, rank, depth + 1) for _ in range(rng.randrange(not depth, 4))]
    return dict(zip("abc", parts, strict=False)) if kind < 5 else parts


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def round_trip_random_trees(path):
    for seed in range(60):
        tree = random_tree(random.Random(seed), dist.get_rank())
        shardkeep.save({"object": Holder(tree)}, path, overwrite=True)
        fresh = Holder()
        shardkeep.load({"object": fresh}, path)
        assert describe(fresh.state) == describe(tree), seed


def test_objects_get_back_whatever_each_rank_had_in_them(path):
    on_ranks(2, round_trip_random_trees, path)


def batches(rank):
    order = torch.Generator().manual_seed(rank)
    return StatefulDataLoader(range(100 * rank, 100 * rank + 40), 2, True, generator=order)


def resume_loading(path):
    rank = dist.get_rank()
    loader, fresh = batches(rank), batches(rank)
    running = iter(loader)
    for _ in range(3 + rank):
        next(running)
    shardkeep.save({"data": loader}, path)
    shardkeep.load({"data": fresh}, path)
    assert describe(list(fresh)) == describe(list(running))


def test_a_data_loader_goes_on_from_its_own_position(path):
    on_ranks(2, resume_loading, path)
    assert "PerRank" in refusal(
        "MISMATCH", shardkeep.load, {"data": batches(0)}, path, per_rank="all"
    )


class Quantized(nn.Module):
    """Like a float8 layer of Transformer Engine, it has bytes that no two ranks share."""

    def __init__(self, mark, queue=40_000):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.norm = nn.BatchNorm1d(4)
        self.norm.running_mean += mark
        self.register_buffer("queue", torch.full([queue], float(mark)))
        self.packed = bytes([mark]) * (70_000 + mark)

    def get_extra_state(self):
        return torch.frombuffer(bytearray(self.packed), dtype=torch.uint8)

    def set_extra_state(self, state):
        self.packed = state.numpy().tobytes()


def load_buffers(path, mark):
    fresh = Quantized(99)
    shardkeep.load({"model": fresh}, path)
    assert describe(fresh.state_dict()) == describe(Quantized(mark).state_dict())


def save_buffers(path):
    mark = dist.get_rank() + 1
    shardkeep.save({"model": Quantized(mark)}, path, check_replicas=True)
    load_buffers(path, mark)
    shardkeep.save_async({"model": Quantized(mark)}, path, overwrite=True, lazy=True).wait()
    load_buffers(path, mark)


def test_buffers_and_extra_state_are_each_ranks_own_and_otherwise_the_firsts(tmp_path, path):
    on_ranks(3, save_buffers, path)
    load_buffers(path, 1)
    assert describe(shardkeep.read(path)["model"]) == describe(dict(Quantized(1).state_dict()))
    convert(path, tmp_path / "out.safetensors")
    exported = read(tmp_path / "out.safetensors")
    assert exported.keys() == {f"model.{name}" for name in Quantized(1).state_dict()}
    assert exported["model._extra_state"][2] == Quantized(1).packed


def refuse_large_differences(path):
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2))
    own = torch.full((300, 100), float(rank == 3))
    replicated = DTensor.from_local(own, mesh, [Replicate(), Shard(0)])
    messages = [
        refusal("INVALID_ARGUMENT", shardkeep.save, {"a": {"w": tensor}}, path)
        for tensor in [own, replicated, torch.ones(300 + rank // 3, 100)]
    ]
    messages.append(
        refusal(
            "INVALID_ARGUMENT", shardkeep.save, {"a": {"w": rank // 3}}, path, check_replicas=True
        )
    )
    assert not path.exists()
    return messages


def test_a_large_tensor_that_differs_fails_the_save_and_the_error_has_the_cure(path):
    messages = on_ranks(4, refuse_large_differences, path)
    assert messages[1:] == messages[:-1]
    for message, first in zip(messages[0], [0, 1, 0, 0], strict=True):
        for words in ["'a.w'", f"rank {first}", "rank 3", "Shard", "PerRank"]:
            assert words in message


class LocalAdam(optim.Optimizer):
    """As fused kernels do, it keeps plain tensors for whatever part of a parameter is here."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            self.state[parameter] = {"moment": 2 * local.detach(), "step": torch.tensor(1.0)}


def sharded_training(kind):
    size, rank = dist.get_world_size(), dist.get_rank()
    whole = torch.arange(7.0 * 9000).view(7, 9000)
    if kind == "DTensor":
        given = weight = nn.Parameter(
            distribute_tensor(whole, init_device_mesh("cpu", (size,)), [Shard(0)])
        )
    else:
        weight = nn.Parameter(whole.chunk(size, 1)[rank].clone())
        tensor = weight if kind == "Shard" else weight.data
        given = shardkeep.Shard(tensor, whole.shape, (0, rank * 9000 // size))
    return {"w": given, "optimizer": LocalAdam([weight])}


KINDS = ["DTensor", "Shard", "Shard of the data"]


def save_moments(folder):
    for kind in KINDS:
        state = sharded_training(kind)
        state["optimizer"].step()
        shardkeep.save(state, folder / kind)


def load_moments(folder):
    for kind in KINDS:
        expected, fresh, used = (sharded_training(kind) for _ in range(3))
        for state in (expected, used):
            state["optimizer"].step()
        next(iter(used["optimizer"].state.values()))["moment"].zero_()
        for state in (fresh, used):
            shardkeep.load(state, folder / kind)
            got, wanted = (s["optimizer"].state_dict()["state"] for s in (state, expected))
            assert type(got[0]["moment"]) is torch.Tensor
            assert describe(got) == describe(wanted)


def test_optimizer_state_follows_the_sharding_of_its_parameter(tmp_path):
    on_ranks(2, save_moments, tmp_path)
    on_ranks(3, load_moments, tmp_path)


def save_what_only_one_rank_has(path):
    rank = dist.get_rank()

    def make():
        model = nn.ParameterList([torch.ones(2), torch.ones(2)])
        return {"model": model, "optimizer": optim.Adam(model), "object": Holder({"pending": None})}

    state, fresh = make(), make()
    state["model"][rank].sum().backward()
    state["optimizer"].step()
    state["object"].state = {"n": torch.ones(1)} | ({} if rank else {"pending": "a batch"})
    shardkeep.save(state | {"seen": {"a": 1} | ({"b": 2} if rank else {})}, path)
    shardkeep.load(fresh, path)
    for key in ["optimizer", "object"]:
        assert describe(fresh[key].state_dict()) == describe(state[key].state_dict())
    assert "'seen.b' was saved by other" in refusal(
        "MISMATCH", shardkeep.load, {"seen": {"a": 0, "b": 0}}, path
    )

    state = {"head": nn.Linear(2, 2) if rank else None}
    shardkeep.save(state, path, overwrite=True)
    shardkeep.load(state, path)
    assert (state["head"] is None) == (rank == 0)


def test_no_rank_gets_a_key_that_only_another_saved(path):
    on_ranks(2, save_what_only_one_rank_has, path)
    assert shardkeep.load({"head": nn.Linear(2, 2)}, path).unused == []


def save_slight_differences(path):
    def make(mark):
        model = nn.Module()
        model.register_buffer("queue", torch.zeros(4096, 128))
        model.queue[[0, -1], 5] = mark
        return model

    saved, fresh = make(dist.get_rank() + 1), make(0)
    shardkeep.save({"model": saved, "a": saved.queue[0, 5].clone(), "b": torch.tensor(1.0)}, path)
    shardkeep.load({"model": fresh}, path)
    assert torch.equal(fresh.queue, saved.queue)
    tied = dict.fromkeys("ab", torch.tensor(0.0))
    assert "same memory" in refusal("MISMATCH", shardkeep.load, tied, path)


def test_a_buffer_is_compared_in_full_and_a_ranks_own_copy_cannot_share_memory(path):
    on_ranks(2, save_slight_differences, path)


def resume_stage(path):
    def stage(rate):
        model = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(2, 2)})
        return {"model": model, "optimizer": optim.SGD(model.parameters(), lr=rate)}

    shardkeep.save(stage(dist.get_rank() + 1), path)
    fresh = stage(9)
    shardkeep.load(fresh, path)
    return fresh["optimizer"].param_groups[0]["lr"]


def test_the_stages_of_a_pipeline_keep_their_own_settings(path):
    assert on_ranks(2, resume_stage, path) == [1, 2]


def save_one_ranks_weights(path):
    rank = dist.get_rank()
    shardkeep.save({"w": torch.full([2], rank), "same": torch.ones(2), "n": rank}, path)


def load_renamed(path):
    state = {"new": None}
    shardkeep.load(state, path)
    return state["new"].tolist()


@pytest.mark.parametrize("target", ["safetensors", "dcp"])
def test_a_conversion_keeps_every_ranks_copy_or_refuses(tmp_path, path, target):
    on_ranks(2, save_one_ranks_weights, path)
    message = convert(path, tmp_path / "no", "--to", target, status=1).stderr
    assert "differed between the ranks" in message
    assert "--exclude" in message
    convert(path, tmp_path / "rest", "--to", target, "--exclude", "w", "--exclude", "n")
    assert list(shardkeep.read(tmp_path / "rest")) == ["same"]
    convert(path, tmp_path / "copy", "--include", "w", "--rename", "^w$=new", "--ranks", 3)
    assert on_ranks(2, load_renamed, tmp_path / "copy") == [[0, 0], [1, 1]]
