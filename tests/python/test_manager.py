import os
import signal

import torch
import torch.distributed as dist
from ranks import on_ranks, refusal

import shardkeep


def save_steps(manager, steps):
    return [manager.save(n, {"w": torch.full([999], n), "log": [0] * n}) for n in steps]


def test_the_last_steps_and_the_milestones_are_kept_and_the_latest_is_restored(tmp_path):
    manager = shardkeep.Manager(tmp_path / "run", keep=2, keep_every=3)
    state = {"w": torch.zeros(999, dtype=torch.long), "log": []}
    assert (manager.restore(state), manager.latest(), state["log"]) == (None, None, [])
    reports = save_steps(manager, range(1, 7))
    assert (manager.steps(), reports[-1].removed_steps) == ([3, 5, 6], [4])
    assert (manager.restore(state), state["w"][0], len(state["log"])) == (6, 6, 6)
    assert (manager.restore(state, 3), state["w"][0], len(state["log"])) == (3, 3, 3)
    assert "its latest is 6" in refusal("NOT_FOUND", manager.restore, state, 4)
    assert "negative" in refusal("INVALID_ARGUMENT", manager.save, -1, state)
    assert manager.sweep().files == 0


def test_a_damaged_step_is_an_error_or_is_passed_over_and_then_replaced(tmp_path, caplog):
    manager = shardkeep.Manager(tmp_path, keep=None)
    save_steps(manager, [1, 2])
    [data] = manager.path_of(2).glob("data-*")
    spoiled = bytearray(data.read_bytes())
    spoiled[2000] ^= 1
    data.write_bytes(spoiled)
    state = {"w": torch.zeros(999, dtype=torch.long), "log": []}
    assert data.name in refusal("CORRUPT", manager.restore, state)
    assert (manager.restore(state, fall_back=True), state["w"].max(), state["log"]) == (1, 1, [0])
    assert (manager.last_restore.step, manager.last_restore.damaged_steps) == (1, [2])
    assert "step 2 was passed over" in caplog.text
    save_steps(manager, [2])
    assert manager.restore(state) == 2


class Overwriter:
    """Replaces the checkpoint between a load's look at its keys and its read."""

    def __init__(self, path):
        self.path, self.loaded = path, None

    def state_dict(self):
        if self.path:
            new = {"o": {"a": torch.ones(1), "b": torch.ones(1)}}
            shardkeep.Checkpointer().save(new, self.path, overwrite=True)
            self.path = None
        return {}

    def load_state_dict(self, state):
        self.loaded = state


def test_a_checkpoint_that_is_replaced_during_a_load_is_read_afresh_and_never_mixed(tmp_path):
    manager = shardkeep.Manager(tmp_path)
    for load in [manager.restore, lambda state: shardkeep.load(state, manager.path_of(1))]:
        manager.save(1, {"o": {"a": torch.zeros(1)}}, overwrite=True)
        item = Overwriter(manager.path_of(1))
        load({"o": item})
        assert item.loaded == {"a": 1, "b": 1}


def train_until_told(folder):
    manager = shardkeep.Manager(folder, save_on_signals=[signal.SIGTERM])
    for step in range(100):
        if step == 5 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if step == 4:
            manager.save_async(step, {"step": step})
        if manager.save_requested():
            manager.save(step, {"step": step})
            return manager.steps()


def test_a_signal_to_one_rank_makes_all_save_at_the_same_step(tmp_path):
    assert on_ranks(3, train_until_told, tmp_path) == [[4, 5]] * 3


def make_it_too_early(folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    manager = shardkeep.Manager(folder / "run")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    assert "before init_process_group" in refusal("INVALID_ARGUMENT", manager.save, 1, {})
    shardkeep.Manager(folder / "run").save(1, {"rank": shardkeep.PerRank(rank)})


def test_a_manager_from_before_the_job_was_formed_is_refused(tmp_path):
    on_ranks(2, make_it_too_early, tmp_path)
    assert shardkeep.read(tmp_path / "run/step-1")["rank"].value == [0, 1]
