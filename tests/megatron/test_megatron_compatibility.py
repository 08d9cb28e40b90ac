"""What tests/compatibility pins, for `shardkeep.megatron`. This is only ever added to."""

import argparse

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedObject
from tools import ROOT

import shardkeep.megatron as ours

GOLDEN = ROOT / "tests/compatibility/golden/v1/megatron"


def saved_state():
    rows = torch.arange(8.0).view(4, 2)
    return {
        "w": [ShardedTensor.from_rank_offsets("w", rows[2 * n :][:2], (0, n, 2)) for n in (0, 1)],
        "rng": ShardedObject("rng", {"seed": 5, "state": torch.arange(3)}, (1,), (0,)),
        "iteration": 7,
        "args": argparse.Namespace(hidden_size=2),
    }


def check(path):
    wanted = {
        "w": ShardedTensor.from_rank_offsets("w", torch.zeros(4, 2)),
        "rng": ShardedObject("rng", None, (1,), (0,)),
    }
    loaded = ours.load(sharded_state_dict=wanted, checkpoint_dir=path)
    assert loaded["w"].flatten().tolist() == list(range(8))
    assert (loaded["rng"]["seed"], loaded["rng"]["state"].tolist()) == (5, [0, 1, 2])
    assert loaded["iteration"] == ours.load_common_state_dict(path)["iteration"] == 7
    assert loaded["args"] == argparse.Namespace(hidden_size=2)
    assert ours.load_content_metadata(path) == {"version": 1}
    assert ours.check_is_distributed_checkpoint(path)
    assert ours.load_tensors_metadata(path)["w"].global_shape == (4, 2)
    assert "w" in ours.load_sharded_metadata(path)
    assert torch.equal(ours.load_plain_tensors(path)["w"], loaded["w"])


def test_the_golden_checkpoint_loads():
    check(GOLDEN)


def test_a_program_that_uses_the_whole_api_runs(tmp_path):
    ours.install(reshardable_optimizer=True, compress=True, timeout=60)
    try:
        queue = ours.AsyncQueue()
        request = ours.save(
            saved_state(), tmp_path, async_sharded_save=True, content_metadata={"version": 1}
        )
        queue.schedule_async_request(request)
        assert queue.get_num_unfinalized_calls() == 1
        queue.maybe_finalize_async_calls(blocking=True)
        queue.close()
    finally:
        ours.uninstall()
    check(tmp_path)
