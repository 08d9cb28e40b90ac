"""The pieces that a framework's hook is built from."""

import argparse
import collections
import enum
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from tools import entries

import shardkeep
from shardkeep import FlatState, Shard, Shards

WHOLE = torch.arange(72.0).view(12, 6)


def every_nth(whole, axis):
    """This rank's rows or columns, when they are dealt out in turn."""
    indices = range(dist.get_rank(), whole.shape[axis], dist.get_world_size())
    offsets = [(index, 0) if axis == 0 else (0, index) for index in indices]
    return Shards([Shard(whole.narrow(axis, at[axis], 1), whole.shape, at) for at in offsets])


def in_state(kind, shards):
    return FlatState({"layer.w": shards}) if kind == "flat" else {"layer": {"w": shards}}


def save_rows(folder):
    rows = every_nth(WHOLE, 0)
    for kind in ("flat", "nested"):
        shardkeep.save(in_state(kind, rows), folder / kind)
    gathered = shardkeep.gather(rows, 1)
    assert torch.equal(gathered, WHOLE) if dist.get_rank() == 1 else gathered is None
    with_gap = Shards(rows.parts[1:] if dist.get_rank() == 2 else rows.parts)
    return refusal("INVALID_ARGUMENT", shardkeep.save, {"w": with_gap}, folder / "gap")


def load_columns(folder):
    for kind in ("flat", "nested"):
        whole = torch.zeros_like(WHOLE)
        shardkeep.load(in_state(kind, every_nth(whole, 1)), folder / kind)
        expected = torch.zeros_like(WHOLE)
        expected[:, dist.get_rank() :: 2] = WHOLE[:, dist.get_rank() :: 2]
        assert torch.equal(whole, expected)
    whole = torch.zeros_like(WHOLE)
    shards = Shards([Shard(whole, whole.shape, (0, 0))] * dist.get_rank())
    shardkeep.load(in_state("nested", shards), folder / "nested")
    assert torch.equal(whole, WHOLE * dist.get_rank())


def test_several_boxes_of_a_rank_load_as_any_others(tmp_path):
    errors = set(on_ranks(3, save_rows, tmp_path))
    assert len(errors) == 1
    assert "[2:3, 0:6]" in errors.pop()
    assert set(entries(tmp_path / "flat")) == {"layer.w"}
    assert torch.equal(shardkeep.read(tmp_path / "nested")["layer"]["w"], WHOLE)
    on_ranks(2, load_columns, tmp_path)


def test_boxes_of_an_array_come_back_as_an_array(path):
    shards = Shards([Shard(np.full(2, at), (4,), (at,)) for at in (2, 0)])
    shardkeep.save({"a": shards}, path)
    for whole in (shardkeep.read(path)["a"], shardkeep.gather(shards)):
        assert describe(whole) == describe(np.array([0, 0, 2, 2]))


@pytest.mark.parametrize("kind", [dict, FlatState])
def test_a_lazy_save_has_captured_each_box_once_it_is_staged(path, kind):
    halves = [torch.ones(1 << 20), torch.ones(1 << 20)]
    shards = Shards([Shard(half, (2 << 20,), (n << 20,)) for n, half in enumerate(halves)])
    saving = shardkeep.save_async(kind(w=shards), path, lazy=True, staging_bytes=4 << 20)
    saving.wait_staged()
    for half in halves:
        half.zero_()
    saving.wait()
    assert shardkeep.read(path)["w"].all()


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([torch.ones(2)], "each item is a Shard"),
        (Shard(torch.ones(2), (2,), (0,)), "takes a list"),
        ([Shard(torch.ones(1), (2,), (0,)), Shard(torch.ones(1), (3,), (1,))], "[3]"),
        ([Shard(torch.ones(1), (2,), (0,)), Shard(torch.ones(1).int(), (2,), (1,))], "I32"),
        ([Shard(torch.ones(2), (3,), (0,)), Shard(torch.ones(2), (3,), (1,))], "overlap"),
    ],
)
def test_boxes_that_are_not_one_tensor_are_refused(path, parts, words):
    message = refusal("INVALID_ARGUMENT", shardkeep.save, {"w": Shards(parts)}, path)
    assert "'w'" in message
    assert words in message
    assert shardkeep.commit_time(path) is None


def test_a_flat_state_stores_each_item_under_its_own_name(path):
    saved = {"w": torch.ones(2), "a": np.arange(3), "rng": {"z": 1, "key": [torch.arange(3)]}}
    shardkeep.save(FlatState(saved), path)
    assert set(entries(path)) == {"w", "a", "rng"}
    weight = torch.zeros(2)
    state = FlatState(w=weight, a=np.zeros(3, int), rng=None)
    shardkeep.load(state, path)
    assert describe(dict(state)) == describe(saved)
    assert state["w"] is weight

    state = FlatState({"module.w": torch.zeros(2), "other": 5, "rng": None})
    assert "'module.w' is not stored" in refusal("MISMATCH", shardkeep.load, state, path)
    assert state["rng"] is None
    report = shardkeep.load(state, path, strict=False)
    assert (report.missing, report.unused) == (["module.w", "other"], ["a", "w"])
    assert (state["other"], state["rng"]["z"]) == (5, 1)


def test_a_manager_takes_a_flat_state(path):
    manager, state = shardkeep.Manager(path), FlatState(both=None)
    manager.save(3, FlatState(both=[torch.ones(1), 2]))
    assert (manager.restore(state), state["both"][1]) == (3, 2)
    assert shardkeep.inspect(manager.path_of(3)).values == ["both"]


def test_what_a_flat_state_cannot_hold_is_refused_by_name(path):
    def save(code, state):
        return refusal(code, shardkeep.save, FlatState(state), path)

    assert "'in.0': a sharded tensor" in save("UNSUPPORTED", {"in": [Shards([])]})
    assert "'args': a argparse.FileType" in save("UNSUPPORTED", {"args": argparse.FileType()})
    assert "its key 1.5" in save("UNSUPPORTED", {1.5: 1})
    assert "reserved" in save("INVALID_ARGUMENT", {"__python__": 1})


class Color(enum.Enum):
    RED = 1


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_described_objects_are_made_again_only_if_they_are_allowed(path):
    args = argparse.Namespace(color=Color.RED, kind=Color, sizes=[1, 2])
    traps = [Trap(path.parent / "sprung")] * 2
    saved = {"args": args, "traps": traps, "shape": torch.Size([2])}
    saved |= {"counts": collections.defaultdict(int, a=1), "w": torch.ones(2)}
    shardkeep.save(shardkeep.to_opaque(saved), path)
    stored, refused = shardkeep.read(path), []
    loaded = shardkeep.from_opaque(stored, [argparse.Namespace, Color], refused.append)
    assert (loaded["args"], loaded["shape"], loaded["counts"]) == (args, (2,), {"a": 1})
    assert loaded["w"] is stored["w"]
    assert [type(trap) for trap in loaded["traps"]] == [shardkeep.Opaque] * 2
    assert (refused, os.path.exists(traps[0].folder)) == (["posix.mkdir"], False)
    assert shardkeep.from_opaque(stored["args"], []) == stored["args"]
    renamed = shardkeep.from_opaque(shardkeep.to_opaque(Color.RED), [(str, f"{__name__}.Color")])
    assert renamed == "1"


def test_what_cannot_be_described_or_made_is_an_error():
    assert "generator" in refusal("UNSUPPORTED", shardkeep.to_opaque, [(n for n in [])])
    loop = argparse.Namespace()
    loop.inner = loop
    assert "contains itself" in refusal("INVALID_ARGUMENT", shardkeep.to_opaque, loop)
    red, allowed = shardkeep.to_opaque(Color.RED), [(len, f"{__name__}.Color")]
    assert "TypeError" in refusal("INVALID_ARGUMENT", shardkeep.from_opaque, red, allowed)


def use_collectives():
    rank, checkpointer = dist.get_rank(), shardkeep.default_checkpointer()
    errors = [
        refusal("INVALID_ARGUMENT", checkpointer.agree, "divide", lambda: 1 / (rank - 1)),
        refusal("INVALID_ARGUMENT", checkpointer.sum, 0.5 if rank == 2 else 1),
        refusal("UNSUPPORTED", checkpointer.compare, {"odd": object() if rank == 2 else 1}),
        refusal("INVALID_ARGUMENT", checkpointer.agree, "nest", lambda: checkpointer.sum(1)),
    ]
    assert checkpointer.agree("count", lambda: rank) == rank
    assert [checkpointer.sum(n) for n in (rank, rank - 1, -1, 2**63)] == [3, 0, 2**64 - 3, 2**63]
    values = {
        "same": {1, "a", float("inf")},
        "w": torch.full([2], rank // 2),
        f"only {rank % 2}": 1,
    }
    return errors, checkpointer.compare(values)


def test_the_small_collectives_have_one_outcome():
    (errors, first), (same, second), (again, third) = on_ranks(3, use_collectives)
    assert errors == same == again
    assert errors[0].startswith("cannot divide")
    assert "rank 1" in errors[0]
    assert "ZeroDivisionError" in errors[0]
    assert "rank 2" in errors[1]
    assert "'odd'" in errors[2]
    assert "during another" in errors[3]
    assert (first, second, third) == ([], ["only 0", "only 1"], ["w"])


def test_the_small_collectives_work_in_one_process(path):
    checkpointer = shardkeep.default_checkpointer()
    saving = shardkeep.save_async({"w": torch.ones(1 << 20)}, path)
    assert (checkpointer.sum(-1), checkpointer.compare({"a": 1})) == (2**64 - 1, [])
    assert saving.done_on_all_ranks()  # Those calls have waited for it.
    assert "timeout" in refusal("INVALID_ARGUMENT", shardkeep.default_checkpointer, timeout=0)


def poll_saves(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    polls = []
    for number in range(10):
        state = {"w": Shard(torch.full([1 << 16], number), (size << 16,), (rank << 16,))}
        saving = shardkeep.save_async(state, folder / str(number))
        polls.append(0)
        while not saving.done_on_all_ranks():
            polls[-1] += 1
        assert saving.done()
        saving.wait()
    # A rank that says no is heard by all, wherever it is.
    for late in range(size):
        saving.done = lambda late=late: rank != late
        assert not saving.done_on_all_ranks()
    return polls


@pytest.mark.parametrize("ranks", [2, 5])
def test_all_ranks_see_a_save_end_at_the_same_poll(tmp_path, ranks):
    first, *others = on_ranks(ranks, poll_saves, tmp_path)
    assert others == [first] * (ranks - 1)
    assert shardkeep.read(tmp_path / "9")["w"].unique().tolist() == [9]
