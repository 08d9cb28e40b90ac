import functools
import json
import os
import pathlib
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, refusal
from safetensors.torch import save_file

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


def roll_back(folder):
    manager = shardkeep.Manager(folder, keep=2)
    state = {"w": torch.zeros(999, dtype=torch.long), "log": []}
    manager.restore(state, 5)
    manager.save_async(6, {"w": torch.full([999], -6), "log": []}).wait()
    return manager.steps()


def test_a_rollback_on_other_ranks_is_what_a_restart_resumes(tmp_path):
    save_steps(shardkeep.Manager(tmp_path), [5, 6, 7])
    assert on_ranks(2, roll_back, tmp_path) == [[5, 6]] * 2
    state = {"w": torch.zeros(999, dtype=torch.long), "log": []}
    assert (shardkeep.Manager(tmp_path).restore(state), state["w"][0]) == (6, -6)
    assert sorted(os.listdir(tmp_path)) == ["step-5", "step-6"]


def write_dcp(state, folder):
    dcp.save(state, checkpoint_id=folder)


def write_safetensors(state, folder):
    folder.mkdir(parents=True)
    save_file(state, folder / "model.safetensors")


def write_shards(state, folder):
    folder.mkdir(parents=True)
    torch.save(state, folder / "part-a.bin")
    index = {"weight_map": dict.fromkeys(state, "part-a.bin")}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def write_torch_save(state, folder):
    folder.mkdir(parents=True)
    torch.save(state, folder / "model.pt")


other_formats = pytest.mark.parametrize(
    "write", [write_dcp, write_safetensors, write_shards, write_torch_save]
)


@other_formats
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_in_another_format_is_resumed_rolled_back_and_left_as_it_is(tmp_path, write):
    for step in [9, 20, 100]:
        write({"w": torch.full([3], step)}, tmp_path / f"checkpoint-{step}")
    before = set(tmp_path.glob("*/*"))
    manager, state = shardkeep.Manager(tmp_path, keep=1), {"w": torch.zeros(3, dtype=torch.long)}
    assert (manager.restore(state), state["w"][0]) == (100, 100)
    assert (manager.restore(state, 20), state["w"][0]) == (20, 20)
    manager.save(21, {"w": torch.full([3], 21)})
    assert (shardkeep.Manager(tmp_path).restore(state), state["w"][0]) == (21, 21)
    assert before < set(tmp_path.glob("*/*"))


def test_a_run_of_numbered_files_is_refused(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "epoch_3.pt")
    assert "'epoch_3.pt'" in refusal("INVALID_ARGUMENT", shardkeep.Manager(tmp_path).restore, {})


@other_formats
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_overwrite_removes_a_model_in_another_format_and_nothing_else(tmp_path, write):
    folder = tmp_path / "latest"
    write({"w": torch.zeros(3)}, folder)
    beside = {"config.json", "run_config.yaml", "train_state.pt", "optimizer.pt"}
    for name in beside:
        torch.save({"mine": 1}, folder / name)
    shardkeep.save({"w": torch.ones(3)}, folder, overwrite=True)
    left = {name for name in os.listdir(folder) if not name.startswith(("data-", "index-"))}
    assert left == {"manifest", *beside}
    assert shardkeep.read(folder)["w"].all()


def test_an_overwrite_refuses_a_file_that_may_be_the_model_or_may_be_data(tmp_path):
    torch.save({"iteration": 3}, tmp_path / "train_state.pt")
    torch.save({"w": torch.zeros(3)}, tmp_path / "vectors.pt")
    save = functools.partial(shardkeep.save, {"w": torch.ones(3)}, tmp_path, overwrite=True)
    assert "'vectors.pt'" in refusal("ALREADY_EXISTS", save)
    (tmp_path / "vectors.pt").unlink()
    save()
    assert torch.load(tmp_path / "train_state.pt") == {"iteration": 3}


@pytest.mark.parametrize("url", ["gs://a/b", pathlib.Path("hdfs://a/b"), "cache::az://a/b"])
def test_a_url_is_never_a_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in [shardkeep.save, shardkeep.save_async, shardkeep.load]:
        assert "is a URL" in refusal("UNSUPPORTED", call, {"step": 1}, url)
    for call in [shardkeep.read, shardkeep.Manager]:
        assert "is a URL" in refusal("UNSUPPORTED", call, url)
    assert not os.listdir()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shardkeep.Manager("~/run").save(1, {"step": 1})
    shardkeep.save(shardkeep.read("~/run/step-1"), pathlib.Path("~/copy"))
    assert shardkeep.read(tmp_path / "home/copy") == {"step": 1}
    assert "full path" in refusal("INVALID_ARGUMENT", shardkeep.save, {}, "~other/run")
    monkeypatch.delenv("HOME")
    assert "HOME" in refusal("INVALID_ARGUMENT", shardkeep.save, {}, "~/run")
    assert os.listdir() == ["home"]
