"""torchtitan's checkpoint manager, on sharded models."""

import functools
import importlib
import os

import pytest
import torch
import torch.distributed as dist
import torchtitan
import transformers
from mishaps import die, failing_saves, held_saves, until_killed
from ranks import on_ranks, refusal
from titan_job import Job, described, llama_config
from torchtitan.components import checkpointer as stock
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

import shardkeep
import shardkeep.torchtitan
from shardkeep.torchtitan import CheckpointManager


def steps_in(folder):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(folder / "checkpoint"))


job_with_buffer = functools.partial(Job, CheckpointManager, buffer=True)


def train_until_killed(folder):
    job = job_with_buffer(folder).train(5)
    with held_saves():
        job.train(7)
        die()


def resume(folder):
    unbroken = job_with_buffer(folder / "unbroken", load_only=True).train(8).snapshot()
    job = job_with_buffer(folder, seed=1, async_mode="async_with_pinned_mem").load()
    assert job.step == 4
    job.note = 7 + dist.get_rank()
    job.train(6).note = 0
    assert job.train(8).close().snapshot() == unbroken
    return unbroken


def resume_on_other_ranks(folder):
    job = job_with_buffer(folder, seed=1)
    assert "dataloader.dp_rank_2" in refusal("MISMATCH", job.load)
    same_degree = job_with_buffer(
        folder, seed=1, place=(1 - dist.get_rank() % 2, 2), per_rank="first"
    )
    assert same_degree.load(6).note == 7
    assert same_degree.loader.position["buffer"][0].tolist() == [same_degree.loader.rank] * 6
    job = job_with_buffer(folder, seed=1, exclude_from_loading=["dataloader"])
    message = refusal("MISMATCH", job.load, 6)
    assert "'train_state.note' differed" in message
    assert "Config per_rank='first'" in message
    return job.load().snapshot()


def test_a_killed_run_resumes_exactly_and_on_other_ranks(tmp_path):
    until_killed(2, train_until_killed, tmp_path)
    assert steps_in(tmp_path)[-2:] == [4, 6]
    assert shardkeep.commit_time(tmp_path / "checkpoint/step-6") is None
    final, _ = on_ranks(2, resume, tmp_path)
    assert steps_in(tmp_path) == [6, 8]
    assert on_ranks(3, resume_on_other_ranks, tmp_path) == [final] * 3


def job_on_nodes(folder, nodes, **options):
    local = str(folder / f"node-{nodes[dist.get_rank()]}")
    return Job(CheckpointManager, folder, local=local, upload_every=4, **options)


def train_on_nodes(folder):
    job = job_on_nodes(folder, [0, 1])
    assert not job.manager.load()
    job.train(7).manager.maybe_wait_for_saving()
    die()


def resume_on_nodes(folder):
    unbroken = Job(CheckpointManager, folder / "unbroken", load_only=True).train(10).snapshot()
    job = job_on_nodes(folder, [1, 2], seed=1, last_save_in_hf=True).load()
    assert job.step == 6
    assert job.train(10).snapshot() == unbroken
    job.train(11, ends=True).close()
    assert job_on_nodes(folder, [3, 4], seed=1).load().snapshot() == unbroken
    job_on_nodes(folder / "short", [0, 1]).train(3, ends=True).close()
    assert shardkeep.commit_time(folder / "short/checkpoint/step-2") is not None


def test_a_run_with_a_local_tier_resumes_exactly_after_losing_a_node(tmp_path):
    until_killed(2, train_on_nodes, tmp_path)
    assert not (tmp_path / "checkpoint/step-6").exists()
    on_ranks(2, resume_on_nodes, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("checkpoint/step-*")) == [
        "step-10",
        "step-11",
        "step-8",
    ]


def check_steps_of_dcp_load_and_rotate(folder):
    old = Job(stock.CheckpointManager, folder)
    old.loader.state_dict = lambda: {"dp_world_size": 2, f"dp_rank_{dist.get_rank()}": {"read": 2}}
    old.train(2).close()
    job = Job(CheckpointManager, folder, seed=1, async_mode="disabled").load()
    assert job.snapshot() == old.snapshot()
    assert shardkeep.commit_time(folder / "checkpoint/step-2") is None
    job.train(4)
    assert shardkeep.commit_time(folder / "checkpoint/step-4") is not None
    job.train(6).close()
    assert steps_in(folder) == [4, 6]


def check_a_failed_save_removes_no_good_step(folder):
    job = Job(CheckpointManager, folder).train(3)
    with failing_saves():
        job.train(4)
    with pytest.raises(shardkeep.Error):
        job.train(6)
    job.close()
    assert Job(CheckpointManager, folder, seed=1).load().step == 2


def check_the_final_model_opens_in_from_pretrained_and_displaces_no_step(folder):
    if dist.get_rank() == 0:
        llama_config().save_pretrained(folder / "assets")
    dist.barrier()
    exporting = {"assets": str(folder / "assets"), "last_save_in_hf": True}
    job = Job(CheckpointManager, folder, **exporting).train(3, ends=True).close()
    final = folder / "checkpoint/step-3"
    opened = transformers.AutoModelForCausalLM.from_pretrained(final)
    assert described(opened.state_dict()) == job.weights()
    from_hf = {"initial_load_path": str(final), "initial_load_in_hf": True}
    assert Job(CheckpointManager, folder / "next", 1, **from_hf).load().weights() == job.weights()

    longer = Job(CheckpointManager, folder, seed=1).load()
    with failing_saves():
        longer.train(4)
    with pytest.raises(shardkeep.Error):
        longer.close()
    dist.barrier()
    assert steps_in(folder) == [2, 3]


def check_the_last_step_starts_another_run(folder):
    job = Job(CheckpointManager, folder, export_dtype="bfloat16").train(1, ends=True).close()
    final = folder / "checkpoint/step-1"
    assert {each.dtype for each in shardkeep.inspect(final).tensors.values()} == {torch.bfloat16}
    other = Job(CheckpointManager, folder / "next", 1, initial_load_path=str(final)).load()
    rounded = {name: x.bfloat16().float() for name, x in job.model.state_dict().items()}
    assert (other.step, other.weights()) == (0, described(rounded))

    job = Job(CheckpointManager, folder, last_save_model_only=False).train(1, ends=True).close()
    assert Job(CheckpointManager, folder, seed=1).load(1).snapshot() == job.snapshot()


def check_layers_move_between_the_stages_of_a_pipeline(folder):
    def stage(name):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False)})
        adam = AdamW.Config(pattern=".*", lr=ord(name), fused=False)
        optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
        schedule = LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=900)
        parts = {"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedule}
        rest = {"ema": None, "extra_states": {}, "sd_adapter": None, "base_folder": str(folder)}
        return model, optimizers, CheckpointManager.Config(interval=1).build(**parts, **rest)

    torch.manual_seed(dist.get_rank())
    model, optimizers, manager = stage("ab"[dist.get_rank()])
    sum(each.square().sum() for each in model.parameters()).backward()
    optimizers.step()
    manager.save(1)
    manager.close()
    saved = [None, None]
    dist.all_gather_object(saved, described(model.state_dict() | optimizers.state_dict()))
    model, optimizers, manager = stage("ba"[dist.get_rank()])
    assert manager.load()
    assert described(model.state_dict() | optimizers.state_dict()) == saved[1 - dist.get_rank()]


def check_misfits_are_refused_at_the_start(folder):
    assert "'all'" in refusal("INVALID_ARGUMENT", Job, CheckpointManager, folder, per_rank="all")
    assert "is a URL" in refusal("UNSUPPORTED", Job, CheckpointManager, "memory://run")


def run_checks(checks, folder):
    for check in checks:
        check(folder / check.__name__)


def test_the_manager_on_two_ranks(tmp_path):
    checks = [
        check_steps_of_dcp_load_and_rotate,
        check_a_failed_save_removes_no_good_step,
        check_the_final_model_opens_in_from_pretrained_and_displaces_no_step,
        check_the_last_step_starts_another_run,
        check_layers_move_between_the_stages_of_a_pipeline,
        check_misfits_are_refused_at_the_start,
    ]
    on_ranks(2, run_checks, checks, tmp_path)


def test_another_version_is_refused_by_the_import(monkeypatch):
    monkeypatch.setattr(torchtitan, "__version__", "0.5.0")
    assert "this is 0.5.0" in refusal("UNSUPPORTED", importlib.reload, shardkeep.torchtitan)
