"""Hugging Face Accelerate with shardkeep.accelerate."""

import random
import shutil
import threading
from unittest import mock

import accelerate
import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from accelerate.utils import ProjectConfiguration
from mishaps import die, until_killed
from on_accelerate import (
    FSDP1,
    before_commit,
    is_sharded,
    killed_while_saving,
    names_in,
    start_afresh,
    turn_on_fsdp,
    whole,
)
from ranks import on_ranks, refusal
from tools import DATA
from torch.utils.data import DataLoader, IterableDataset

import shardkeep
import shardkeep.accelerate

STEPS_IN_EPOCH = 3


class Position:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, saved):
        self.step = saved["step"]


class Stream(IterableDataset):
    """It shuffles by its epoch, as those of the datasets library do."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(12), 12))


class Job:
    """A training loop that saves within its epochs. An epoch is 12 samples, on any ranks."""

    def __init__(
        self, root, fsdp=None, hook=True, limit=None, stream=False, batch=4, workers=0, **loading
    ):
        start_afresh()
        (shardkeep.accelerate.install if hook else shardkeep.accelerate.uninstall)()
        self.accelerator = accelerator = Accelerator(
            cpu=True,
            project_config=ProjectConfiguration(
                str(root), automatic_checkpoint_naming=True, total_limit=limit, iteration=1
            ),
            dataloader_config=DataLoaderConfiguration(**loading),
        )
        if fsdp is not None:
            turn_on_fsdp(accelerator, **fsdp)
        # Accelerate makes one only on GPUs.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=3)
        accelerate.utils.set_seed(0)
        layers = [torch.nn.Embedding(12, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 2)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        samples, size = Stream() if stream else range(12), batch // accelerator.num_processes
        forking = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        loader = DataLoader(samples, size, shuffle=not stream, **forking)
        self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        assert is_sharded(self.model) == (fsdp is not None)
        self.position, self.log = Position(), {}
        accelerator.register_for_checkpointing(self.position)
        accelerate.utils.set_seed(accelerator.process_index)

    def train(self, steps, save_at=range(99)):
        while self.position.step < steps:
            loader, done = self.loader, self.position.step % STEPS_IN_EPOCH
            if done and not loader.use_stateful_dataloader:
                loader = self.accelerator.skip_first_batches(loader, done)
            for batch in loader:
                self.step(batch)
                if self.position.step in save_at:
                    self.accelerator.save_state()
                if self.position.step == steps:
                    break
        shardkeep.accelerate.wait()
        return self

    def step(self, batch):
        with self.accelerator.accumulate(self.model):
            loss = self.model(batch).square().mean() + random.random() + np.random.rand()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.position.step += 1
        self.log[self.position.step] = (batch.tolist(), loss.item())

    def load(self, *folder):
        self.accelerator.load_state(*folder)
        return self

    def state(self):
        return {
            "model": whole(self.model),
            "optimizer": whole(self.optimizer.state_dict()["state"]),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.accelerator.scaler.state_dict(),
            "steps": (self.position.step, self.accelerator.step),
        }

    def goes_on_as(self, unbroken):
        assert self.log
        assert self.log == {step: unbroken.log[step] for step in self.log}
        assert self.state() == unbroken.state()


def train_with_limit(root, fsdp):
    Job(root, fsdp, limit=1).train(8)


def resume(root, fsdp):
    unbroken = Job(root / "unbroken", fsdp).train(8, [])
    resumed = Job(root / "killed", fsdp, limit=1).load().train(8)
    assert min(resumed.log) == 5
    resumed.goes_on_as(unbroken)
    cut_short = root / "copy/checkpoints/checkpoint_5"
    assert "never finished" in refusal("NOT_FOUND", resumed.load, cut_short)


@pytest.mark.parametrize("fsdp", [{}, FSDP1], ids=["fsdp2", "fsdp1"])
def test_a_killed_run_goes_on_exactly_from_its_only_whole_step(tmp_path, fsdp):
    killed_while_saving("checkpoint_5", 2, train_with_limit, tmp_path / "killed", fsdp)
    assert names_in(tmp_path / "killed/checkpoints") == ["checkpoint_4", "checkpoint_5"]
    shutil.copytree(tmp_path / "killed", tmp_path / "copy")
    on_ranks(2, resume, tmp_path, fsdp)
    assert names_in(tmp_path / "killed/checkpoints") == ["checkpoint_8"]


LOADERS = {
    "plain": {},
    "seedable": {"use_seedable_sampler": True},
    "stateful": {"use_stateful_dataloader": True},
    "dispatched": {"stream": True},
    "stream": {"stream": True, "dispatch_batches": False},
}


def resume_with_each_loader(root):
    for name, options in LOADERS.items():
        unbroken = Job(root / name, **options).train(7, [3])
        assert len({str(samples) for samples, _ in unbroken.log.values()}) > STEPS_IN_EPOCH
        if not dist.is_initialized():  # The hook leaves an unbroken run as it was.
            Job(root, hook=False, **options).train(7, []).goes_on_as(unbroken)

        # From the last batch of an epoch, and again from within an epoch that was itself resumed.
        Job(root / name, **options).load().train(4)
        Job(root / name, **options).load().train(5)
        Job(root / name, **options).load().train(7, []).goes_on_as(unbroken)

    job = Job(root / "broken off")
    for batch in job.loader:
        job.step(batch)
        break
    job.accelerator.save_state()
    unbroken = Job(root / "whole").train(4, [3])
    Job(root / "broken off").load().train(4, []).goes_on_as(unbroken)
    job = Job(root / "empty").load(root / "whole/checkpoints/checkpoint_1")
    assert not list(job.accelerator.skip_first_batches(job.loader, STEPS_IN_EPOCH))
    job.train(4, []).goes_on_as(unbroken)


@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "ddp"])
def test_each_kind_of_loader_goes_on_with_the_same_samples(tmp_path, ranks):
    on_ranks(ranks, resume_with_each_loader, tmp_path)


def samples_of(job):
    every = job.accelerator.gather_for_metrics([job.log], use_gather_object=True)
    return {step: sorted(x for log in every for x in log[step][0]) for step in job.log}


def go_on(root, source, fsdp):
    """Each run is of 7 steps. Returns the state after 4, and the samples of each step."""
    results = {}
    for name in "plain", "stateful":
        job = Job(root / name, fsdp, **LOADERS[name])
        if source is None:
            job.train(7, [4])
        samples = samples_of(job)
        job.load((source or root) / name / "checkpoints/checkpoint_1")
        results[name] = job.state(), samples or samples_of(job.train(7, []))
    return results


def start_on_two(root):
    job = Job(root / "own")
    job.position.step = 7 + dist.get_rank()
    job.accelerator.save_state()
    return go_on(root, None, {})


def change_batch_size(root, source):
    job = Job(root, batch=3, **LOADERS["stateful"])
    before, step = job.state(), source / "stateful/checkpoints/checkpoint_1"
    assert "install(exact_samples=False)" in refusal("MISMATCH", job.load, step)
    assert job.state() == before
    shardkeep.accelerate.install(exact_samples=False)
    assert len(list(job.load(step).loader)) == 3

    job = Job(root, batch=2).load(source / "plain/checkpoints/checkpoint_1")
    too_few, enough = (job.accelerator.skip_first_batches(job.loader, n) for n in (1, 2))
    assert "4 were seen" in refusal("MISMATCH", list, too_few)
    return sorted(torch.cat(list(enough)).tolist())


def take_the_first_ranks(root, step):
    job = Job(root)
    message = refusal("MISMATCH", job.load, step)
    assert "'custom' differed" in message
    assert "install per_rank='first'" in message
    shardkeep.accelerate.install(per_rank="first")
    assert job.load(step).position.step == 7


# Each is saved within its first epoch, which a stateful loader starts when it is prepared.
SHUFFLERS = {name: LOADERS[name] for name in ("plain", "seedable", "stateful")}
SHUFFLERS["workers"] = LOADERS["stateful"] | {"workers": 1}


def finish_the_first_epoch(root, source):
    """The samples of its last two steps."""
    jobs = {}
    for name, options in SHUFFLERS.items():
        job = Job(root / name, **options)
        if source is None:
            job.train(3, [1])
        else:
            job.load(source / name / "checkpoints/checkpoint_1").train(3, [])
        jobs[name] = [samples_of(job)[step] for step in (2, 3)]
    return jobs


def go_on_alone(root, source):
    first_epochs = finish_the_first_epoch(root, None)
    assert finish_the_first_epoch(root / "same", root) == first_epochs
    take_the_first_ranks(root, source / "own/checkpoints/checkpoint_1")
    return go_on(root / "again", source, None), change_batch_size(root, source), first_epochs


def test_another_number_of_ranks_goes_on_with_the_same_samples_and_state_or_fails(tmp_path):
    on_two = on_ranks(2, start_on_two, tmp_path / "two")[0]
    [(alone, rest, first_epochs)] = on_ranks(1, go_on_alone, tmp_path / "one", tmp_path / "two")
    for name, (state, samples) in on_two.items():
        assert alone[name] == (state, {step: samples[step] for step in (5, 6, 7)})
    assert rest == sorted(on_two["plain"][1][5] + on_two["plain"][1][6])
    back = on_ranks(2, finish_the_first_epoch, tmp_path / "back", tmp_path / "one")
    assert back == [first_epochs] * 2


def save_while_training(root):
    job, steps = Job(root, {}, limit=1), root / "checkpoints"
    job.train(1)
    may_commit, saved = threading.Event(), job.state()
    with before_commit("checkpoint_2", lambda: may_commit.wait(60)):
        assert job.accelerator.save_state() == steps / "checkpoint_2"
    job.step(torch.arange(2))
    assert shardkeep.commit_time(steps / "checkpoint_2") is None
    assert shardkeep.commit_time(steps / "checkpoint_1") is not None
    dist.barrier()
    may_commit.set()
    assert job.load().state() == saved

    job.accelerator.project_configuration.iteration = 2
    with pytest.raises(ValueError, match="already holds"):
        job.accelerator.save_state()
    job.accelerator.project_configuration.iteration = 3
    failing = steps / "checkpoint_3"
    with before_commit("checkpoint_3", lambda: shutil.rmtree(failing, ignore_errors=True)):
        job.accelerator.save_state()
    assert "checkpoint_3" in refusal("STORAGE", job.accelerator.save_state)
    assert names_in(steps) == ["checkpoint_2"]
    dist.barrier()

    shardkeep.accelerate.install(lazy=True, compress=True)
    job.accelerator.save_state()
    job.step(torch.arange(2))
    assert job.load().state() == saved
    job.accelerator.save_state()  # Nothing waits for this but the end of the process.


def test_saves_run_behind_training_and_a_failed_one_removes_nothing(tmp_path):
    on_ranks(2, save_while_training, tmp_path)
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_5"]


def fail_unseen(root):
    with before_commit("checkpoint_1", lambda: shutil.rmtree(root, ignore_errors=True)):
        Job(root).accelerator.save_state()


def test_a_failure_that_nothing_has_raised_fails_the_process(tmp_path):
    with pytest.raises(AssertionError) as raised:
        on_ranks(1, fail_unseen, tmp_path / "run")
    assert raised.traceback[-1].locals["process"].exitcode == 1


def take_over(root):
    for name, fsdp in {"ddp": None, "dcp": {"state_dict_type": "SHARDED_STATE_DICT"}}.items():
        stock = Job(root / name, fsdp, hook=False).train(2).state()
        dist.barrier()
        job = Job(root / name, fsdp, limit=2).load()
        assert job.state() == stock
        job.train(3)

        job.accelerator.project_configuration.automatic_checkpoint_naming = False
        job.accelerator.save_state(root / name / "checkpoints/checkpoint_2")
        assert job.load(root / name / "checkpoints/checkpoint_2").position.step == 3


def test_accelerates_own_steps_load_and_are_replaced_and_rotated(tmp_path):
    on_ranks(2, take_over, tmp_path)
    for name in "ddp", "dcp":
        assert names_in(tmp_path / name / "checkpoints") == ["checkpoint_2", "checkpoint_3"]
        left = " ".join(names_in(tmp_path / name / "checkpoints/checkpoint_2"))
        assert not any(word in left for word in ["model", "optimizer", "scheduler", ".pkl"])


def test_rotation_counts_only_whole_steps_and_takes_an_earlier_history_first(tmp_path):
    steps = shardkeep.accelerate.Steps("step-", "last", "last", (), ())
    run = tmp_path / "run"
    for number in 2, 3, 10, 30:
        shardkeep.save({"n": number}, run / f"step-{number}")
    shardkeep.save({"n": 1}, tmp_path / "linked")
    (run / "step-1").symlink_to(tmp_path / "linked")
    for name in "step-4", "step-best":
        (run / name).mkdir()

    steps.rotate(run / "step-10", 4)
    assert names_in(run) == ["step-1", "step-10", "step-2", "step-3", "step-4", "step-best"]
    steps.rotate(run / "step-10", 3, best=run / "step-2")
    assert names_in(run) == ["step-10", "step-2", "step-3", "step-4", "step-best"]
    assert shardkeep.read(tmp_path / "linked") == {"n": 1}
    steps.rotate(run / "step-10", 1, best=run / "step-2")
    assert names_in(run) == ["step-10", "step-2", "step-best"]


def pretrained():
    return transformers.LlamaForCausalLM.from_pretrained(DATA / "hf-llama-tiny", dtype="float32")


def prepare_llama(seed, is_adapted):
    start_afresh()
    shardkeep.accelerate.install()
    accelerator, model = Accelerator(cpu=True), pretrained()
    torch.manual_seed(seed)
    if is_adapted:
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    else:
        turn_on_fsdp(accelerator)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    model, optimizer = accelerator.prepare(model, optimizer)
    tokens = torch.randint(97, (1, 8))
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    return accelerator, model, optimizer


def save_models(root):
    def state():
        return whole(model), whole(optimizer.state_dict()["state"])

    def save_adapter(models, weights, folder):
        if accelerator.is_main_process:
            accelerator.unwrap_model(models[0]).save_pretrained(folder)
            weights.pop()

    accelerator, model, optimizer = prepare_llama(0, is_adapted=True)
    accelerator.register_save_state_pre_hook(save_adapter)
    accelerator.save_state(root / "adapter")
    saved = state()
    accelerator, model, optimizer = prepare_llama(1, is_adapted=True)
    assert "model" in refusal("MISMATCH", accelerator.load_state, root / "adapter")
    accelerator.register_load_state_pre_hook(
        lambda models, folder: models.pop().load_adapter(folder, "default", True)
    )
    accelerator.load_state(root / "adapter")
    assert state() == saved

    accelerator, model, optimizer = prepare_llama(0, is_adapted=False)
    assert is_sharded(model)
    accelerator.save_state(root / "sharded")
    shardkeep.export(model, root / "final")
    return whole(model)


def test_hooks_can_take_over_an_adapter_and_the_final_model_opens_in_from_pretrained(tmp_path):
    weights = on_ranks(2, save_models, tmp_path)[0]
    assert not any(name[:5] == "model" for name in shardkeep.inspect(tmp_path / "adapter").keys)
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")) == weights
    shardkeep.load({"model": (model := pretrained())}, tmp_path / "sharded")
    assert whole(model) == weights


def meet_misfits(root):
    job = Job(root)
    assert "no checkpoint" in refusal("NOT_FOUND", job.load)
    job.train(1).accelerator.register_for_checkpointing(Position())
    assert "register_for_checkpointing" in refusal("MISMATCH", job.load)

    late = Job(root / "late", hook=False, **SHUFFLERS["workers"])
    shardkeep.accelerate.install()
    assert "before install()" in refusal("MISMATCH", late.train(1).load)

    accelerator, model = late.accelerator, torch.nn.Linear(2, 2)
    accelerator.project_configuration.save_on_each_node = True
    assert "save_on_each_node" in refusal("UNSUPPORTED", accelerator.prepare, model)
    accelerator.state.distributed_type = DistributedType.DEEPSPEED
    assert "DeepSpeed" in refusal("UNSUPPORTED", accelerator.prepare, model)

    shardkeep.accelerate.uninstall()
    stock = dict(vars(Accelerator))
    with mock.patch.object(Accelerator, "load_state", mock.Mock()):
        assert "load_state" in refusal("UNSUPPORTED", shardkeep.accelerate.install)
    with mock.patch.object(accelerate, "__version__", "1.10.1"):
        assert "1.10.1" in refusal("UNSUPPORTED", shardkeep.accelerate.install)
    assert dict(vars(Accelerator)) == stock


def test_what_does_not_fit_is_refused_before_training(tmp_path):
    on_ranks(1, meet_misfits, tmp_path)


def job_on_nodes(root, nodes):
    job = Job(root / "run", fsdp={}, limit=2)
    shardkeep.accelerate.install(local=root / f"node-{nodes[dist.get_rank()]}", upload_every=100)
    return job


def train_on_nodes(root):
    job_on_nodes(root, [0, 1]).train(4)
    die()


def resume_on_nodes(root):
    unbroken = Job(root / "unbroken", fsdp={}).train(7, save_at=()).state()
    with pytest.raises(ValueError, match="has later steps"):
        job_on_nodes(root, [1, 2]).train(1)
    job = job_on_nodes(root, [1, 2]).load()
    assert job.position.step == 4
    assert job.train(7).state() == unbroken
    assert job.load(root / "run/checkpoints/tiered/step-6").position.step == 6
    job.accelerator.end_training()


def test_a_run_with_a_local_tier_goes_on_exactly_after_losing_a_node(tmp_path):
    until_killed(2, train_on_nodes, tmp_path)
    assert names_in(tmp_path / "run/checkpoints/tiered") == ["run-id"]
    on_ranks(2, resume_on_nodes, tmp_path)
    assert names_in(tmp_path / "run/checkpoints/tiered") == ["run-id", "step-7"]
