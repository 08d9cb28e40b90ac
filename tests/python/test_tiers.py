"""A local tier on gloo ranks, which are really killed, and whose nodes are really emptied."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refusal
from tools import inspect, run

import shardkeep

ROWS, COLUMNS = 2400, 700


def whole(step):
    return torch.arange(ROWS * COLUMNS, dtype=torch.int32).view(ROWS, COLUMNS) + step


def state_of(step, axis=0):
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = whole(step).tensor_split(size, axis)
    offset = [0, 0]
    offset[axis] = sum(part.shape[axis] for part in parts[:rank])
    return {"w": shardkeep.Shard(parts[rank].clone(), (ROWS, COLUMNS), offset), "step": step}


def manager_of(base, nodes, **options):
    local = base / f"node-{nodes[dist.get_rank()]}"
    return shardkeep.Manager(base / "root", local=local, **{"upload_every": 100} | options)


def restore(manager, axis=0):
    state = state_of(0, axis)
    step = manager.restore(state)
    assert torch.equal(state["w"].tensor, state_of(step or 0, axis)["w"].tensor)
    assert state["step"] == (step or 0)
    return step


def save_and_crash(base, nodes, steps):
    manager = manager_of(base, nodes)
    restore(manager)
    for step in steps:
        manager.save_async(step, state_of(step), lazy=step % 2 == 0)
    manager.wait_uploaded()
    sys.last_value = RuntimeError("as if uncaught")


def resume_and_crash(base, nodes, axis):
    manager = manager_of(base, nodes)
    sys.last_value = RuntimeError("as if uncaught")
    return restore(manager, axis), manager.last_restore.lost_steps


def test_a_job_resumes_on_other_nodes_in_another_layout_until_too_many_are_gone(tmp_path):
    on_ranks(7, save_and_crash, tmp_path, [0, 1, 2, 3, 3, 3, 1], [100, 101, 102])
    assert shardkeep.Manager(tmp_path / "root").steps() == [100]
    assert inspect("verify", tmp_path / "root").stdout.startswith("ok")
    shutil.rmtree(tmp_path / "node-3")
    assert on_ranks(7, resume_and_crash, tmp_path, [2, 5, 6, 0, 7, 1, 8], 1) == [(102, [])] * 7
    assert on_ranks(2, resume_and_crash, tmp_path, [0, 2], 0) == [(100, [101, 102])] * 2


def save_and_exit(base):
    manager = manager_of(base, [0, 1, 2])
    for step in 1, 2:
        manager.save_async(step, state_of(step))
    assert shardkeep.load(state := state_of(0, 1), manager.path_of(1)).bytes
    assert state["step"] == 1
    dist.destroy_process_group()


def test_the_last_step_is_uploaded_at_a_clean_exit(tmp_path):
    on_ranks(3, save_and_exit, tmp_path)
    assert sorted(os.listdir(tmp_path / "root")) == ["run-id", "step-2"]
    assert torch.equal(shardkeep.read(tmp_path / "root/step-2")["w"], whole(2))


SCRIPT = """
import os, shutil, sys, shardkeep
def main():
    shardkeep.Manager(sys.argv[1] + "/root", local=sys.argv[1] + "/local", copies=1,
                      upload_every=9).save(1, {"step": 1})
main()
"""


@pytest.mark.parametrize(
    ("ending", "status", "steps", "message"),
    [
        ("", 0, [1], ""),
        ("raise RuntimeError('diverged')", 1, [], "diverged"),
        ("shutil.rmtree(sys.argv[1] + '/root')", 1, [], "cannot upload step 1"),
        ("shutil.rmtree(sys.argv[1])", 0, [], ""),
    ],
)
def test_how_a_script_ends_decides_on_the_last_upload(tmp_path, ending, status, steps, message):
    done = run(sys.executable, "-c", SCRIPT + ending, tmp_path / "all", status=status)
    assert message in done.stderr if message else not done.stderr
    assert shardkeep.Manager(tmp_path / "all/root").steps() == steps


def train_until_killed(rank, base, nodes, victim, delay, committed):
    """The other ranks end when they lose contact. The default Checkpointer would connect afresh."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{base}/store", rank=rank, world_size=len(nodes))
    manager = manager_of(base, nodes, keep=2, upload_every=2, checkpointer=shardkeep.Checkpointer())
    step = restore(manager, 1) or 0
    with contextlib.suppress(shardkeep.Error):
        for count in range(1000):
            manager.save_async(step := step + 1, state_of(step)).wait()
            committed[rank] = step
            if count == 0 and nodes[rank] == victim:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
    os._exit(3)


def test_a_node_that_is_killed_at_any_moment_costs_no_committed_step(tmp_path):
    context = multiprocessing.get_context("forkserver")
    chance = random.Random(os.environ.get("SHARDKEEP_TEST_SEED", "1"))
    for victim in [0, 1, 2] * int(os.environ.get("SHARDKEEP_KILLS", "1")):
        nodes = chance.sample([0, 1, 2, chance.randrange(3)], 4)
        committed = context.Array("i", 4, lock=False)
        arguments = (tmp_path, nodes, victim, chance.uniform(0, 0.4), committed)
        ranks = [context.Process(target=train_until_killed, args=(r, *arguments)) for r in range(4)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        assert {process.exitcode for process in ranks} == {3, -signal.SIGKILL}
        (tmp_path / "store").unlink(missing_ok=True)
        shutil.rmtree(tmp_path / f"node-{victim}")
        [(step, lost)] = {
            (step, *map(tuple, rest))
            for step, *rest in on_ranks(3, resume_and_crash, tmp_path, [0, 1, 2], 0)
        }
        assert max(committed) <= step <= max(committed) + 1
        assert not lost
        for uploaded in shardkeep.Manager(tmp_path / "root").steps():
            assert torch.equal(
                shardkeep.read(tmp_path / f"root/step-{uploaded}")["w"], whole(uploaded)
            )


def test_bad_options_are_refused(tmp_path):
    for options, words in [
        ({"local": ""}, "local is empty"),
        ({"upload_every": 10}, "without local"),
        ({"local": tmp_path / "local", "upload_every": 0}, "positive"),
    ]:
        assert words in refusal("INVALID_ARGUMENT", shardkeep.Manager, tmp_path, **options)
