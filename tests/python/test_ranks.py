"""Jobs of several ranks."""

import itertools
import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from shardkeep._runtime import _calls

SHAPES = [(8, 12), (7, 5), (1, 3), (0, 4), (2, 3, 5)]


def whole(shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def layouts(mesh):
    choices = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=mesh.ndim)
    return list(itertools.product(SHAPES, choices))


def reshard_between_all_placements(path, mesh_shapes):
    first, second = (init_device_mesh("cpu", shape) for shape in mesh_shapes)
    saved = [distribute_tensor(whole(shape), first, how) for shape, how in layouts(first)]
    scalar = distribute_tensor(torch.tensor(5.0), first)
    shardkeep.save({"all": saved, "scalar": scalar}, path)
    stored = shardkeep.read(path)
    assert describe(stored) == describe(
        {"all": [whole(t.shape) for t in saved], "scalar": torch.tensor(5.0)}
    )
    for turn, replicas in enumerate(["read_each", "read_once"] * 2):
        choices = [how for _, how in layouts(second)]
        hows = [choices[(3 * i + i // 3 + turn) % len(choices)] for i in range(len(saved))]
        expected = [
            distribute_tensor(whole(t.shape), second, how)
            for t, how in zip(saved, hows, strict=True)
        ]
        loaded = [torch.zeros_like(tensor) for tensor in expected]
        shardkeep.load({"all": loaded}, path, replicas=replicas)
        assert describe([t.to_local() for t in loaded]) == describe(
            [t.to_local() for t in expected]
        )


def test_any_placement_loads_into_any_other(tmp_path):
    on_ranks(4, reshard_between_all_placements, tmp_path / "a", [(2, 2), (4,)])
    on_ranks(6, reshard_between_all_placements, tmp_path / "b", [(6,), (3, 2)])


def save_odd_meshes(path):
    rank = dist.get_rank()
    grid, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    dp, tp = grid.get_coordinate()

    def local(tensor, mesh, placements, shape):
        stride = torch.empty(shape).stride()
        return DTensor.from_local(tensor, mesh, placements, shape=torch.Size(shape), stride=stride)

    # As FSDP2 does it: tensor parallelism cuts first.
    fsdp = whole((13, 2)).chunk(2)[tp].chunk(2)[dp]
    fused = torch.cat([part.chunk(4, 1)[rank] for part in whole((2, 24)).chunk(3, 1)], 1)
    state = {
        "fsdp": local(fsdp, grid, [_StridedShard(0, split_factor=2), Shard(0)], (13, 2)),
        "fused": local(fused, line, [_StridedShard(1, split_factor=3)], (2, 24)),
        "some ranks": distribute_tensor(whole((5, 2)), DeviceMesh("cpu", [1, 3]), [Shard(0)]),
    }
    shardkeep.save(state, path)
    loaded = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    shardkeep.load(loaded, path)
    assert all(torch.equal(loaded[key].to_local(), state[key].to_local()) for key in state)

    partial = {"grad": [DTensor.from_local(torch.ones(2), line, [Partial()])]}
    message = refusal("UNSUPPORTED", shardkeep.save, partial, path.with_name("no"))
    assert "'grad.0'" in message
    assert "Partial" in message
    uneven = {"w": local(torch.ones(rank + 1), line, [Shard(0)], (10,))}
    assert "should have [3]" in refusal("UNSUPPORTED", shardkeep.save, uneven, path.with_name("no"))


def test_strided_shards_and_meshes_of_some_ranks_are_stored_as_their_whole_tensors(path):
    on_ranks(4, save_odd_meshes, path)
    expected = {"fsdp": whole((13, 2)), "fused": whole((2, 24)), "some ranks": whole((5, 2))}
    assert describe(shardkeep.read(path)) == describe(expected)
    assert list(path.parent.iterdir()) == [path]


class Loader:
    def __init__(self, cursor):
        self.cursor = cursor

    def state_dict(self):
        return {"cursor": self.cursor, "order": torch.arange(self.cursor)}

    def load_state_dict(self, state):
        assert len(state["order"]) == state["cursor"]
        self.cursor = state["cursor"]


def save_cursors(path):
    shardkeep.save({"data": shardkeep.PerRank(Loader(10 + dist.get_rank())), "step": 3}, path)
    loader = Loader(0)
    shardkeep.load({"data": shardkeep.PerRank(loader)}, path)
    return loader.cursor


def load_cursors(path):
    state = {"data": shardkeep.PerRank(Loader(0)), "step": 0}
    message = refusal("MISMATCH", shardkeep.load, state, path)
    assert f"each of 4 ranks, but this job has {dist.get_world_size()}" in message
    assert shardkeep.load(state, path, per_rank="own_or_skip").missing == ["data"]
    assert (state["data"].value.cursor, state["step"]) == (0, 3)
    shardkeep.load(state, path, per_rank="first")
    assert state["data"].value.cursor == 10
    shardkeep.load(state, path, per_rank="all")
    assert [loader["cursor"] for loader in state["data"].value] == [10, 11, 12, 13]


def test_cursors_of_another_number_of_ranks_are_refused_skipped_or_all_loaded(path):
    assert on_ranks(4, save_cursors, path) == [10, 11, 12, 13]
    on_ranks(2, load_cursors, path)
    on_ranks(8, load_cursors, path)
    assert len(shardkeep.read(path)["data"].value) == 4


def fail_on_one_rank(path):
    odd = dist.get_rank() == 1
    messages = [refusal("UNSUPPORTED", shardkeep.save, {"x": object() if odd else 1}, path)]
    assert not path.exists()
    messages.append(refusal("INVALID_ARGUMENT", shardkeep.save, {}, f"{path}{odd}"))
    shardkeep.save({"data": Loader(2), "w": torch.ones(2)}, path)
    weights = torch.zeros(2, device="meta" if odd else "cpu")
    messages.append(refusal("UNSUPPORTED", shardkeep.load, {"w": weights}, path))
    loader = Loader(2)
    if odd:
        loader.load_state_dict = lambda state: 1 / 0
    messages.append(refusal("INVALID_ARGUMENT", shardkeep.load, {"data": loader}, path))
    return messages


def test_what_fails_on_one_rank_is_the_same_error_on_all(path):
    messages = on_ranks(3, fail_on_one_rank, path)
    assert messages[0] == messages[1] == messages[2]
    words = ["rank 1: 'x'", "different calls", "rank 1: 'w'", "rank 1: 'data': ZeroDivision"]
    assert all(word in message for word, message in zip(words, messages[0], strict=True))


def fields_of_errors(path):
    def fields(work, state):
        with pytest.raises(shardkeep.Error) as raised:
            work(state, path)
        return raised.value.rank, raised.value.key, raised.value.file

    unfit = fields(shardkeep.save, {"a": {"b": object() if dist.get_rank() else 1}})
    shardkeep.save({"a": {"w": torch.ones(2)}}, path)
    return unfit, fields(shardkeep.save, {}), fields(shardkeep.load, {"a": {"w": torch.ones(3)}})


def test_an_error_has_its_rank_key_and_file_as_fields(path):
    expected = ((1, "a.b", None), (0, None, str(path)), (None, "a.w", None))
    assert on_ranks(2, fields_of_errors, path) == [expected] * 2


def build_stages(layers):
    model = torch.nn.ModuleDict()
    for layer in layers:
        torch.manual_seed(layer)
        model[f"layer{layer}"] = torch.nn.Linear(3, layer + 1)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def step_stages(state):
    sum(weights.square().sum() for weights in state["model"].parameters()).backward()
    state["optimizer"].step()
    return state


def save_stage(path):
    state = step_stages(build_stages([[0], [1, 2]][dist.get_rank()]))
    assert shardkeep.save(state, path).warnings == []


def load_stage(path):
    layers = [[0, 1], [2]][dist.get_rank()]
    state = build_stages(layers)
    assert shardkeep.load(state, path).unused == []
    expected = step_stages(build_stages(layers))
    assert describe([part.state_dict() for part in state.values()]) == describe(
        [part.state_dict() for part in expected.values()]
    )


def test_a_pipeline_resumes_with_its_layers_on_other_stages(path):
    on_ranks(2, save_stage, path)
    on_ranks(2, load_stage, path)


def load_and_list_what_was_heard(path, layers_by_rank):
    heard, tree_of = set(), _calls.tree_of
    _calls.tree_of = lambda entries: heard.update(key for key, *_ in entries) or tree_of(entries)
    layers = layers_by_rank[dist.get_rank()]
    state = build_stages(layers) if layers else {"model": None}
    report = shardkeep.load(state, path, strict=False)
    if layers is None:
        return sorted(state["model"])
    names = {step for key in heard for step in key if "layer" in str(step)}
    return sorted({name.split(".")[-2] for name in names}), report.missing


def test_a_stage_hears_only_of_its_own_layers_and_of_those_that_no_rank_has(path):
    shardkeep.save(step_stages(build_stages(range(5))), path)
    assert on_ranks(3, load_and_list_what_was_heard, path, [[0], [1, 2], [2, 3]]) == [
        (["layer0", "layer4"], []),
        (["layer1", "layer2", "layer4"], []),
        (["layer2", "layer3", "layer4"], []),
    ]


def test_a_placeholder_gets_what_other_stages_hold_and_a_new_stage_misses_its_own(path):
    shardkeep.save(step_stages(build_stages([0])), path)
    own, whole, new = on_ranks(3, load_and_list_what_was_heard, path, [[0], None, [7]])
    assert whole == ["layer0.bias", "layer0.weight"]
    assert "optimizer.members.0.model.layer7.weight" in own[1]
    assert new[1] == own[1]


def use_subgroups(folder):
    rank = dist.get_rank()
    own = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    if rank % 2:  # The other group never calls, and must not be needed.
        state = {"w": shardkeep.Shard(torch.tensor([rank]), (2,), (rank // 2,))}
        shardkeep.save(state, folder / "odd", group=own)
        gathered = shardkeep.gather(state["w"], dst=1, group=own)
        assert (gathered.tolist() if rank == 3 else gathered) == ([1, 3] if rank == 3 else None)
    if rank == 0:
        shardkeep.save({"alone": True}, folder / "alone", group=shardkeep.SINGLE_PROCESS)
    dist.barrier(dist.new_group())
    stranger = dist.new_group([0])
    if rank:
        assert "not a process group" in refusal(
            "INVALID_ARGUMENT", shardkeep.Checkpointer, stranger
        )


def test_a_subgroup_or_one_rank_saves_without_the_others(tmp_path):
    on_ranks(4, use_subgroups, tmp_path)
    assert shardkeep.read(tmp_path / "odd")["w"].tolist() == [1, 3]
    assert shardkeep.read(tmp_path / "alone") == {"alone": True}


def gather_in_siblings():
    """As `split_group` leaves them up to PyTorch 2.8: with one name, and so one store prefix."""
    rank, registry = dist.get_rank(), dist.distributed_c10d
    own = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])][rank in (1, 2)]
    store = dist.PrefixStore("split/", registry._get_default_store())
    registry._world.pg_map[own] = (dist.get_backend(own), store)
    dist.barrier()
    time.sleep(0.5 * (rank % 2))  # The first of one group and the second of the other come first.
    gathered = shardkeep.gather(torch.tensor(rank), group=own, timeout=30)
    return gathered if gathered is None else gathered.tolist()


def test_sibling_groups_with_one_name_do_not_mix():
    assert on_ranks(4, gather_in_siblings) == [[0, 3], [1, 2], None, None]


def vary_the_limits(path):
    counts = []
    for turn in range(8):
        limits = {"timeout": 500 - turn * dist.get_rank(), "staging_bytes": (4 + turn) << 20}
        report = shardkeep.save({"w": torch.ones(1 << 23)}, path, overwrite=True, **limits)
        assert report.pool_peak <= limits["staging_bytes"]
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts


def test_other_limits_at_each_call_and_on_each_rank_open_no_more_connections(path):
    assert all(len(set(counts)) == 1 for counts in on_ranks(2, vary_the_limits, path))


def save_beside_collectives(path):
    def forbidden(*arguments, **options):
        raise AssertionError("a collective of torch.distributed was used")

    world, reduce = dist.group.WORLD, dist.all_reduce
    for name in dir(dist):
        words = ("_object", "gather", "broadcast", "barrier", "reduce")
        if name.islower() and any(word in name for word in words):
            setattr(dist, name, forbidden)
    before = world._get_sequence_number_for_group()
    weights = torch.full((1 << 22,), 1.0)
    state = {"w": shardkeep.Shard(weights, (2 << 22,), (dist.get_rank() << 22,)), "n": [1]}
    saving = shardkeep.save_async(state, path)
    for _ in range(20):
        reduce(weights[:10])
    saving.wait()
    shardkeep.load(state, path, replicas="read_once")
    shardkeep.gather(weights[:3])
    assert world._get_sequence_number_for_group() == before + 20
    assert weights.sum() == 1 << 22
    shardkeep.save_async(state, f"{path}2")
    dist.destroy_process_group()
    assert shardkeep.read(f"{path}2")["n"] == [1]


def test_the_trainers_group_carries_nothing_and_may_be_used_or_destroyed_during_a_save(path):
    on_ranks(2, save_beside_collectives, path)


def gather_everything():
    rank = dist.get_rank()
    tensor = distribute_tensor(whole((7, 5)).bfloat16(), init_device_mesh("cpu", (3,)), [Shard(1)])
    batch = torch.full(([4, 0, 1][rank], 2), rank, requires_grad=False)
    large = torch.full((3_000_000,), float(rank))
    gathered = [
        shardkeep.gather(x, dst=2) for x in (tensor, batch, batch.numpy(), torch.tensor(rank))
    ]
    joined = shardkeep.gather(large, staging_bytes=4 << 20)
    assert (
        joined is None
        if rank
        else torch.equal(joined, torch.arange(3.0).repeat_interleave(3_000_000))
    )
    assert "rank" in refusal("INVALID_ARGUMENT", shardkeep.gather, torch.ones(1, rank + 1))
    assert "not a tensor" in refusal("INVALID_ARGUMENT", shardkeep.gather, [1] if rank else batch)
    return describe(gathered)


def test_gather_gives_one_rank_a_dtensor_or_uneven_batches():
    batches = torch.tensor([[0, 0]] * 4 + [[2, 2]])
    expected = [whole((7, 5)).bfloat16(), batches, np.array(batches.tolist()), torch.arange(3)]
    assert on_ranks(3, gather_everything) == [describe([None] * 4)] * 2 + [describe(expected)]
