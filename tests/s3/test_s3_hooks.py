"""The hooks, on sharded models whose checkpoints are in a bucket."""

import os
import pathlib

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning_job import AtStep, Module, every, fit, snapshot
from mishaps import die, held_saves, until_killed
from on_accelerate import start_afresh, turn_on_fsdp, whole
from ranks import on_ranks, refusal
from titan_job import Job
from torch.distributed.checkpoint.fsspec_filesystem import FsspecReader, FsspecWriter

import shardkeep
import shardkeep.accelerate
import shardkeep.dcp
import shardkeep.lightning
import shardkeep.transformers
from shardkeep.torchtitan import CheckpointManager

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def nothing_is_written_locally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Ranks start where their parent is.
    yield
    assert os.listdir() == []


def tops(folder):
    return sorted({name.split("/")[1] for name in folder.names()})


def check_dcp(url):
    dcp.save({"w": torch.ones(3)}, checkpoint_id=f"{url}/old")
    shardkeep.dcp.install()
    saved = dcp.async_save({"w": torch.full((3,), 2.0)}, checkpoint_id=f"{url}/new").result()
    assert list(saved.state_dict_metadata) == ["w"]
    for name, value in [("old", 1), ("new", 2)]:
        reader, state = FsspecReader(f"{url}/{name}"), {"w": torch.zeros(3)}
        assert list(reader.read_metadata().state_dict_metadata) == ["w"]
        dcp.load(state, storage_reader=reader)
        assert state["w"].tolist() == [value] * 3
    writer = FsspecWriter(f"{url}/other", key="someone-else", secret="not-to-be-shown")
    message = refusal("UNSUPPORTED", dcp.save, state, storage_writer=writer)
    assert "['key', 'secret']" in message
    assert "not-to-be-shown" not in message


def test_dcp_loads_old_and_new_steps_and_takes_no_other_store_for_the_one_meant(folder):
    on_ranks(2, check_dcp, folder / "run")
    assert "run/new/manifest" in folder.names()
    assert tops(folder) == ["new", "old"]


def train_titan_until_killed(url):
    job = Job(CheckpointManager, url).train(5)
    with held_saves():
        job.train(7)
        die()


def resume_titan(url):
    unbroken = Job(CheckpointManager, url, load_only=True).train(10).snapshot()
    job = Job(CheckpointManager, url, seed=1).load()
    assert job.step == 4
    assert job.train(10).close().snapshot() == unbroken


def test_torchtitan_resumes_after_a_kill_and_removes_old_steps(folder):
    until_killed(2, train_titan_until_killed, folder / "run")
    on_ranks(2, resume_titan, folder / "/./run/")
    assert sorted({name.split("/")[2] for name in folder.names()}) == ["step-10", "step-8"]


def fit_until_killed(url):
    shardkeep.lightning.install()
    holding = held_saves()
    fit("sharded", 9, AtStep({5: holding.__enter__, 7: die}), every(3, url, save_last=True))


def resume_the_fit(url):
    shardkeep.lightning.install()
    unbroken = fit("sharded", 9)
    resumed = fit("sharded", 9, every(3, url, save_last=True), ckpt_path="last")
    assert resumed.losses == unbroken.losses[3:]
    assert resumed.at_end == unbroken.at_end


def test_lightning_resumes_from_last_after_a_kill_and_removes_old_steps(folder):
    until_killed(2, fit_until_killed, folder / "run[12]")
    on_ranks(2, resume_the_fit, folder / "/run[12]/")
    assert tops(folder) == ["last.ckpt", "step=9.ckpt"]
    last, step = (folder.names(f"run[12]/{name}/") for name in tops(folder))
    assert list(map(os.path.basename, last)) == list(map(os.path.basename, step))


def take_over_from_lightning(url):
    dist.destroy_process_group()
    fit("auto", 3, every(3, url, save_last=True))
    lightning.Fabric(accelerator="cpu").save(f"{url}/own.ckpt", {"step": 1})
    shardkeep.lightning.install()
    fabric = lightning.Fabric(accelerator="cpu")
    fabric.save(f"{url}/own.ckpt", {"step": 2})
    assert fabric.load(f"{url}/own.ckpt") == {"step": 2}
    assert "as a str" in refusal("INVALID_ARGUMENT", fit, "auto", 1, every(1, pathlib.Path(url)))
    resumed = fit("auto", 6, every(3, url, save_last=True), ckpt_path="last")
    assert len(resumed.losses) == 3
    assert snapshot(Module.load_from_checkpoint(f"{url}/last.ckpt")) == snapshot(resumed)


@pytest.mark.parametrize("server", ["minio", "seaweedfs"])
def test_lightning_replaces_the_files_that_it_wrote_before_the_switch(folder):
    on_ranks(1, take_over_from_lightning, folder / "run")
    assert tops(folder) == ["last.ckpt", "own.ckpt", "step=6.ckpt"]
    assert not {"run/last.ckpt", "run/own.ckpt"} & set(folder.names())


def check_hugging_face(url, local):
    start_afresh()
    shardkeep.accelerate.install()
    accelerator = Accelerator(cpu=True)
    turn_on_fsdp(accelerator)
    model = torch.nn.Linear(4, 4)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    saved = whole(model)
    accelerator.save_state(url)
    torch.nn.init.zeros_(model.weight)
    accelerator.load_state(url)
    assert whole(model) == saved
    refusal("NOT_FOUND", accelerator.load_state, f"{url}-absent")
    accelerator.project_configuration = ProjectConfiguration(url, automatic_checkpoint_naming=True)
    assert "project_dir is the URL" in refusal("UNSUPPORTED", accelerator.prepare, model)

    start_afresh()
    shardkeep.transformers.install()
    arguments = transformers.TrainingArguments(url, use_cpu=True)
    assert "output_dir is" in refusal("UNSUPPORTED", transformers.Trainer, model, arguments)
    arguments.output_dir = local
    trainer = transformers.Trainer(torch.nn.Linear(4, 4), arguments)
    assert "is the URL" in refusal("UNSUPPORTED", trainer.train, url)
    assert "is the URL" in refusal("UNSUPPORTED", trainer.save_model, url)


def test_accelerate_takes_a_url_and_the_trainer_refuses_one(folder, tmp_path_factory):
    on_ranks(2, check_hugging_face, folder / "state", str(tmp_path_factory.mktemp("run")))
    assert "state/manifest" in folder.names()
