"""What dist_checkpointing promises, one part at a time."""

import argparse
import io
import logging.handlers
import os
import pickle
import shutil
import signal
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from manual import samples
from megatron.core import dist_checkpointing as stock
from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelSaveStrategyWrapper,
)
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron_on_cpu import release
from ranks import describe, on_ranks, refusal
from tools import DATA, entries, read
from torch.distributed.checkpoint import CheckpointException

import shardkeep
import shardkeep.megatron as ours
from shardkeep._runtime._gloo import GlooNetwork


def whole(key, data, **options):
    return ShardedTensor.from_rank_offsets(key, data, **options)


def sharing_strategy():
    base = stock.serialization.get_default_save_sharded_strategy()
    return FullyParallelSaveStrategyWrapper(base, dist.group.WORLD)


def test_every_kind_of_part_comes_back_in_its_place(path):
    def state(fill, local):
        return {
            "model": {"w": whole("weight", torch.full([2, 3], fill)), "note": f"common {fill}"},
            "list": [whole("a", torch.full([1], fill)), whole("b", torch.full([], fill))],
            "rng": ShardedObject("rng", (fill, np.arange(3), torch.ones(1)), (1,), (0,)),
            "local": LocalNonpersistentObject(local),
        }

    ours.save(state(1.0, "saved"), path, content_metadata={"v": 2, "dp_cp_group": object()})
    asked = state(0.0, "kept")
    loaded = ours.load(asked, path)
    assert describe(loaded) == describe(
        {
            "model": {"w": torch.ones(2, 3), "note": "common 1.0"},
            "list": [torch.ones(1), torch.ones(())],
            "rng": (1.0, np.arange(3), torch.ones(1)),
            "local": "kept",
            "content_metadata": {"v": 2},
        }
    )
    assert loaded["model"]["w"].data_ptr() == asked["model"]["w"].data.data_ptr()
    assert ours.load_content_metadata(path) == {"v": 2}
    common = {"common_state/shard_0_1"} if release() >= (0, 19) else set()
    assert set(ours.load_sharded_metadata(path)) == {"weight", "a", "b", "rng/shard_0_1"} | common
    assert ours.load_tensors_metadata(path)["weight"].global_shape == (2, 3)
    assert ours.load_plain_tensors(path)["weight"].tolist() == [[1] * 3] * 2
    assert ours.check_is_distributed_checkpoint(path)
    assert not ours.check_is_distributed_checkpoint(path.parent)


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


class Settings:
    def __init__(self):
        self.size = 3


def test_only_allowed_classes_are_made_again(path, caplog):
    args = argparse.Namespace(backend=AttnBackend.auto, signal=signal.SIGTERM, dtype=torch.bfloat16)
    if release() < (0, 16):  # It neither has nor allows one.
        del args.signal
    trap = Trap(path.parent / "sprung")
    ours.save({"args": args, "bytes": io.BytesIO(b"ab"), "trap": trap, "own": Settings()}, path)
    common = ours.load_common_state_dict(path)
    assert (common["args"], common["bytes"].getvalue()) == (args, b"ab")
    assert isinstance(common["trap"], shardkeep.Opaque)
    assert not os.path.exists(trap.folder)
    assert "Settings is left" in caplog.text
    with torch.serialization.safe_globals([Settings]):
        assert ours.load_common_state_dict(path)["own"].size == 3
    assert "generator" in refusal("UNSUPPORTED", ours.save, {"g": (n for n in [])}, path)


@pytest.mark.parametrize("among", ["unexpected", "all"])
def test_the_modes_of_strictness(path, caplog, among):
    def state(*keys):
        return {key: whole(key, torch.ones(2)) for key in keys}

    ours.save(state("both", "stored") | {"o": ShardedObject("o", 1, (1,), (0,))}, path)
    loaded, missing, unexpected = ours.load(state("both", "asked"), path, strict=f"return_{among}")
    assert (set(loaded), unexpected) == ({"both"}, {"asked"})
    assert missing == ({"stored", "o"} if among == "all" else set())
    assert set(ours.load(state("both", "asked"), path, strict="ignore_all")) == {"both"}
    assert not caplog.text
    ours.load(state("both", "asked"), path, strict=f"log_{among}")
    assert ("'asked'" in caplog.text, "'stored'" in caplog.text) == (True, among == "all")
    for mode in [f"raise_{among}", "assume_ok_unexpected"]:
        with pytest.raises(CheckpointingException, match="'asked'"):
            ours.load(state("both", "asked"), path, strict=mode)
    assert set(ours.load(state("both"), path, strict="raise_unexpected")) == {"both"}
    assert "'stored'" in refusal("MISMATCH", ours.load, state("both"), path, strict="raise_all")


def test_a_vocabulary_is_cut_or_padded_with_both_sizes_logged(path, caplog):
    ours.save({"w": whole("w", torch.ones(4, 2))}, path)
    for rows, words in [(3, "[4, 2], and is cut to [3, 2]"), (5, "padded with zeros to [5, 2]")]:
        asked = whole("w", torch.full([rows, 2], 7.0), allow_shape_mismatch=True)
        assert ours.load({"w": asked}, path)["w"][:, 0].tolist() == [1, 1, 1, 1, 0][:rows]
        assert words in caplog.text
    assert "[4, 2]" in refusal("MISMATCH", ours.load, {"w": whole("w", torch.ones(3, 2))}, path)


def test_a_gated_layer_is_merged_without_a_second_copy(path):
    def state(weight):
        return {"fc1": apply_swiglu_sharded_factory(whole("linear_fc1.weight", weight), ())}

    saved, weight = torch.randn(1024, 256), torch.nn.Parameter(torch.zeros(1024, 256))
    ours.save(state(saved), path)
    with torch.profiler.profile(profile_memory=True) as profile:
        merged = ours.load(state(weight), path)["fc1"]
    assert (merged.data_ptr(), merged.shape) == (weight.data_ptr(), weight.shape)
    assert torch.equal(weight, saved)
    assert all(event.cpu_memory_usage < weight.nbytes / 2 for event in profile.events())


def save_experts(path, fault):
    rank = dist.get_rank()
    offset = (0, 0, 1) if fault == "twice" else (0, rank, 2)
    replica = (0, 0, rank if fault == "replica" else 0)
    expert = ShardedTensor.from_rank_offsets(
        "experts", torch.full([3], rank), offset, replica_id=replica, prepend_axis_num=1
    )
    strategy = sharing_strategy() if fault == "replica" else None
    return refusal("INVALID_ARGUMENT", ours.save, {"e": expert}, path, strategy)


@pytest.mark.parametrize(("fault", "words"), [("replica", "[1:2, 0:3]"), ("twice", "differ")])
def test_an_expert_that_is_wrongly_marked_fails_the_save(path, fault, words):
    first, second = on_ranks(2, save_experts, path, fault)
    assert first == second
    assert "'experts'" in first
    assert words in first
    assert not ours.check_is_distributed_checkpoint(path)


def save_replicas(path, fully_parallel):
    rank = dist.get_rank()
    for name in ["barrier", "all_reduce", "broadcast", "all_gather_object", "gather_object"]:
        setattr(dist, name, None)
    data = torch.full([1 << 18], 0.0 if fully_parallel else float(rank))
    state = {name: whole(name, data.clone(), replica_id=(0, 0, rank)) for name in "abcd"}
    strategy = sharing_strategy() if fully_parallel else None
    ours.save(state, path, strategy)
    assert not any(tensor.any() for tensor in ours.load(state, path).values())


@pytest.mark.parametrize("fully_parallel", [False, True])
def test_replicas_share_the_writing_only_if_the_strategy_says_so(path, fully_parallel):
    on_ranks(2, save_replicas, path, fully_parallel)
    files = {piece["file"] for name in "abcd" for piece in entries(path)[name]["pieces"]}
    assert len(files) == 1 + fully_parallel


def test_a_queue_finalizes_in_order_and_not_after_a_failure(path):
    queue, finalized = ours.AsyncQueue(), []
    (path.parent / "file").touch()
    for number in range(2):
        state = {"w": whole("w", torch.full([2], number))}
        request = ours.save(state, path, async_sharded_save=True)
        request.add_finalize_fn(lambda number=number: finalized.append(number))
        assert queue.schedule_async_request(request) == number
    assert (queue.maybe_finalize_async_calls(blocking=True), finalized) == ([0, 1], [0, 1])
    assert ours.load_plain_tensors(path)["w"].tolist() == [1, 1]

    queue.schedule_async_request(ours.save(state, path, async_sharded_save=True))
    queue.schedule_async_request(type(request)(finalized.append, ("work",), [finalized.pop]))
    assert (finalized, queue.get_num_unfinalized_calls()) == ([0, 1, "work"], 1)
    queue.close()

    def save_to_nowhere():
        request = ours.save(state, path.parent / "file/step", async_sharded_save=True)
        request.add_finalize_fn(finalized.clear)
        queue.schedule_async_request(request)
        queue.close()

    with pytest.raises(CheckpointingException, match="file"):
        save_to_nowhere()
    assert (finalized, queue.get_num_unfinalized_calls()) == ([0, 1], 0)


@pytest.mark.parametrize("folder", sorted(DATA.glob("megatron-*")), ids=lambda folder: folder.name)
def test_torch_dist_of_other_versions_loads(folder):
    loaded = ours.load_plain_tensors(folder / "ckpt")
    for name, (_, shape, data) in read(folder / "expected.safetensors").items():
        assert describe(loaded[name])[2:] == (tuple(shape), data)


def test_the_common_file_of_older_versions_is_read(path):
    shardkeep.save({"w": torch.ones(2)}, path)
    torch.save({"args": argparse.Namespace(a=AttnBackend.auto), "iteration": 5}, path / "common.pt")
    state = ours.load({"w": whole("w", torch.zeros(2))}, path, strict="raise_all")
    assert (state["args"].a, state["iteration"]) == (AttnBackend.auto, 5)


def test_one_format_never_hides_a_later_save_of_the_other(path):
    shutil.copytree(DATA / "megatron-dense-tp2/ckpt", path)

    ours.save({"w": whole("w", torch.ones(2))}, path)
    assert set(ours.load_tensors_metadata(path)) == {"w"}
    assert not [*path.glob("*metadata*"), *path.glob("*.distcp")]
    os.utime(path / "manifest", (0, 0))
    shutil.copytree(DATA / "megatron-dense-tp2/ckpt", path, dirs_exist_ok=True)
    assert "a later one of torch_dist" in refusal("INVALID_ARGUMENT", ours.load, {}, path)


def test_install_reaches_names_that_were_imported_and_uninstall_undoes_it(monkeypatch, path):
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.optimizer import DistributedOptimizer

    ours.install()  # What it imports stays.
    ours.uninstall()
    script = types.ModuleType("script")
    script.load_tensors_metadata = serialization.load_tensors_metadata
    monkeypatch.setitem(sys.modules, "script", script)
    owners = [stock, serialization, script, DistributedOptimizer]
    before = [dict(vars(owner)) for owner in owners]
    monkeypatch.setattr("megatron.core.__version__", "0.99.0")
    with pytest.warns(UserWarning, match="this is 0.99.0"):
        ours.install()
    try:
        assert stock.save is ours.save
        assert script.load_tensors_metadata is ours.load_tensors_metadata
        stock.save({"w": whole("w", torch.ones(2))}, path)
        assert "--exclude" in refusal("UNSUPPORTED", stock.remove_sharded_tensors, path, "w")
    finally:
        ours.uninstall()
    assert [dict(vars(owner)) for owner in owners] == before
    monkeypatch.undo()
    monkeypatch.delattr(DistributedOptimizer, "sharded_param_state_fs_model_space")
    assert "sharded_param_state_fs_model_space" in refusal(
        "UNSUPPORTED", ours.install, compress=True
    )
    assert stock.save is before[0]["save"]
    ours.save({"w": whole("w", torch.ones(1 << 18))}, path)
    assert sum(file.stat().st_size for file in path.iterdir()) > 1 << 20


def test_install_can_ask_for_compression(tmp_path):
    sizes = []
    for compress in [True, False]:
        ours.install(compress=compress)
        try:
            stock.save({"w": whole("w", torch.ones(1 << 18))}, tmp_path)
        finally:
            ours.uninstall()
        sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    assert sizes[0] < 1 << 16 < 1 << 20 < sizes[1]


def test_the_code_in_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = samples("docs/megatron.md", "python")
    try:
        exec("\n".join(blocks), {})
    finally:
        ours.uninstall()
    assert ours.check_is_distributed_checkpoint("step-5")


def save_another_common_state(path):
    log, rank = logging.handlers.BufferingHandler(10), dist.get_rank()
    logging.getLogger("shardkeep").addHandler(log)
    state = {"w": whole("w", torch.ones(2), replica_id=rank), "rank": rank, "seen": rank // 2}
    state |= {"new": 1, "kind": 1} if rank == 2 else {"lost": 1, "kind": "1"}
    ours.save(
        state, path, preprocess_common_before_consistancy_check=lambda common: common | {"rank": 0}
    )
    return [record.getMessage() for record in log.buffer]


def test_a_rank_whose_common_state_is_not_rank_0s_warns_as_in_megatron(path):
    first, second, third = on_ranks(3, save_another_common_state, path)
    assert first == second == []
    assert third[0].startswith("Rank 2 common state dict differs")
    assert "only on rank 0: [('lost',)], Keys only on 2: [('new',)]" in third[0]
    assert third[0].endswith(
        "[(('kind',), <class 'str'>, <class 'int'>), (('seen',), <class 'int'>, <class 'int'>)]"
    )


def save_poll_and_load(path):
    rank, groups, join = dist.get_rank(), [], GlooNetwork.join
    GlooNetwork.join = lambda *arguments: groups.append(1) or join(*arguments)
    shardkeep.Checkpointer.inspect = None
    half = ShardedTensor.from_rank_offsets("w", torch.full([2], rank), (0, rank, 2))
    state = {"w": half, "o": ShardedObject("o", [torch.ones(1)], (2,), (rank,)), "step": 3}
    strategy, queue = sharing_strategy(), ours.AsyncQueue()
    queue.schedule_async_request(ours.save(state, path, strategy, async_sharded_save=True))
    while not queue.maybe_finalize_async_calls():
        pass
    half.data.fill_(7)
    assert ours.load(state, path, strict="raise_all")["w"].tolist() == [rank] * 2
    shardkeep.save({"step": 3}, path.with_name("beside"))
    return len(groups)


def test_a_job_opens_one_group_and_loads_without_a_listing(path):
    assert on_ranks(2, save_poll_and_load, path) == [1, 1]
    assert set(entries(path)) == {"w", "o/shard_0_2", "o/shard_1_2", "common_state/shard_0_1"}


def save_without_data(path):
    state = {"w": whole("w", torch.ones(2), replica_id=1 - dist.get_rank())}
    state["w"].data = None
    with pytest.raises(CheckpointingException, match="has no data") as raised:
        ours.save(state, path)
    return raised.value.rank, raised.value.key


def test_an_error_of_one_rank_reaches_all_with_its_fields(path):
    assert on_ranks(2, save_without_data, path) == [(1, "w")] * 2


def test_errors_have_the_classes_and_the_words_that_scripts_look_for(path):
    state = {"w": whole("w", torch.ones(2))}
    assert f"directory {path} does not exist" in refusal("NOT_FOUND", ours.load, state, path)
    path.mkdir()
    assert "is not a distributed checkpoint" in refusal("NOT_FOUND", ours.load, state, path)
    ours.save({"v": whole("v", torch.ones(2))}, path)
    with pytest.raises(CheckpointException, match="'w' is not stored") as raised:
        ours.load(state, path)
    assert (raised.value.key, len(raised.value.failures)) == ("w", 1)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert "Unexpected keys" in refusal("NOT_FOUND", ours.load, state, path, strict="raise_all")
    assert "Missing keys" in refusal("MISMATCH", ours.load, {}, path, strict="raise_all")


def test_all_that_is_listed_can_be_loaded(path):
    ours.save({"w": whole("w", torch.ones(2)), "iteration": 3}, path)
    loaded = ours.load(ours.load_sharded_metadata(path), path)
    common = {"common_state/shard_0_1": {"iteration": 3}} if release() >= (0, 19) else {}
    assert describe(loaded) == describe({"w": torch.ones(2), "iteration": 3} | common)
