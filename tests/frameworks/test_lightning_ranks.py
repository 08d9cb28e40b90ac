"""Lightning's Trainer and Fabric on several ranks."""

import contextlib
import os
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.strategies import DDPStrategy
from lightning_job import (
    AtStep,
    Module,
    every,
    fit,
    loader,
    make_trainer,
    names_in,
    network,
    placement,
    rank_and_size,
    snapshot,
    whole,
)
from mishaps import die, failing_saves, held_saves, until_killed
from ranks import describe, on_ranks, refusal
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep
import shardkeep.lightning

STRATEGIES = ("sharded", "ddp")


def train_until_killed(strategy, folder):
    """Step 3 is saved, and training goes on while step 6 waits to be committed."""
    shardkeep.lightning.install()
    with contextlib.ExitStack() as stack:
        events = AtStep({5: lambda: stack.enter_context(held_saves()), 8: die})
        fit(strategy, 12, events, every(3, folder, save_last=True))


class Tally(lightning.Callback):
    """The ranks' counts differ from step 6 on."""

    count = 7

    def on_train_batch_end(self, trainer, *_):
        self.count += trainer.global_rank * (trainer.global_step > 5)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def resume(strategy, folder, epochs):
    shardkeep.lightning.install()
    # The ranks' own metrics and times are in these, as in most runs.
    stock = [ModelCheckpoint(epochs, "{step}", monitor="loss", save_top_k=-1), Timer()]
    unbroken = fit(strategy, 12, Tally(), *stock)
    resumed = fit(strategy, 12, every(3, folder, save_last=True), ckpt_path="last")
    assert resumed.losses == unbroken.losses[3:]
    assert resumed.at_end == unbroken.at_end
    assert describe(dict(resumed.named_buffers())) == describe(dict(unbroken.named_buffers()))
    return unbroken.at_end


class Noting(Module):
    def training_step(self, batch, number):
        self.batches = [*getattr(self, "batches", []), batch]
        return super().training_step(batch, number)


def resume_on_other_ranks(strategy, folder, epochs):
    def refused(step):
        message = refusal("MISMATCH", fit, strategy, 13, ckpt_path=step)
        assert "install per_rank='first'" in message
        return message

    def longer():
        return StatefulDataLoader(torch.arange(56.0).view(14, 4), batch_size=2)

    shardkeep.lightning.install()
    options = {"kind": Noting, "data": longer, "max_epochs": 2}
    next_epoch = fit(strategy, -1, ckpt_path=epochs / "step=5.ckpt", **options)
    assert describe(next_epoch.batches) == describe(list(longer()))
    assert "repeat or skip samples" in refused(folder / "step=12.ckpt")
    assert "'callbacks.Tally' differed" in refused(epochs / "step=10.ckpt")

    shardkeep.lightning.install(per_rank="first")
    (tally := Tally()).count = 0
    modules = [fit(each, 13, tally, ckpt_path=epochs / "step=12.ckpt") for each in STRATEGIES]
    assert tally.count == 7 + dist.get_rank()
    return [each.at_start for each in modules]


@pytest.mark.parametrize(("strategy", "others"), [("sharded", 3), ("ddp", 1)])
def test_a_killed_run_resumes_exactly_and_on_other_ranks(strategy, others, tmp_path):
    run, epochs = tmp_path / "run", tmp_path / "epochs"
    until_killed(2, train_until_killed, strategy, run)
    assert names_in(run) == [".step=6.ckpt.unfinished", "last.ckpt", "step=3.ckpt"]

    final, _ = on_ranks(2, resume, strategy, run, epochs)
    assert names_in(run) == ["last.ckpt", "step=12.ckpt"]
    assert names_in(run / "last.ckpt") == names_in(run / "step=12.ckpt")

    resumed = on_ranks(others, resume_on_other_ranks, strategy, run, epochs)
    assert resumed == [[final, final]] * others
    shardkeep.lightning.install()
    try:
        loaded = [
            Module.load_from_checkpoint(x) for x in (run / "last.ckpt", epochs / "step=12.ckpt")
        ]
    finally:
        shardkeep.lightning.uninstall()
    assert [snapshot(each)[1][0] for each in loaded] == [final[1][0]] * 2


def check_lightnings_own_checkpoints_load(folder):
    for strategy in STRATEGIES:
        shardkeep.lightning.uninstall()
        old = fit(strategy, 3, every(3, folder / strategy, save_last=True))
        assert shardkeep.commit_time(folder / strategy / "last.ckpt") is None
        shardkeep.lightning.install()
        new = fit(strategy, 6, every(3, folder / strategy, save_last=True), ckpt_path="last")
        assert new.at_start == old.at_end
        assert names_in(folder / strategy) == ["last.ckpt", "step=6.ckpt"]
        assert names_in(folder / strategy / "last.ckpt") == names_in(
            folder / strategy / "step=6.ckpt"
        )


def check_a_failed_save_removes_nothing(folder):
    with contextlib.ExitStack() as stack:
        events = AtStep({5: lambda: stack.enter_context(failing_saves())})
        message = refusal_of(fit, "sharded", 12, events, every(3, folder, save_last="link"))
    messages = [None, None]
    dist.all_gather_object(messages, message)
    assert messages[0] == messages[1]
    assert names_in(folder) == ["last.ckpt", "step=3.ckpt"]
    assert len(fit("sharded", 4, ckpt_path=folder / "last.ckpt").losses) == 1


def check_the_best_step_by_a_metric_that_differs_between_ranks(folder):
    best = ModelCheckpoint(folder, "{step}-{score:.5f}", monitor="score", save_top_k=2)
    module = fit("sharded", 15, best, limit_val_batches=2, num_sanity_val_steps=0)
    assert len(names_in(folder)) == 2
    [scores] = module.trainer.validate(module, loader(), ckpt_path="best", verbose=False)
    assert dist.get_rank() != 0 or scores["score"] == best.best_model_score


class Average(lightning.Callback):
    """Its state has shards, and what one rank alone has."""

    def on_fit_start(self, trainer, module):
        self.state = {"sums": [torch.zeros_like(each) for each in module.parameters()]}

    def on_train_batch_end(self, trainer, module, *_):
        for total, parameter in zip(self.state["sums"], module.parameters(), strict=True):
            total += parameter.detach()
        self.state["seen"] = torch.arange(2 + trainer.global_rank)
        if trainer.global_rank == 1:
            self.state["notes"] = {"own": torch.ones(3)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def described(self):
        assert all(isinstance(each, DTensor) for each in self.state["sums"])
        return describe(self.state | {"sums": list(map(whole, self.state["sums"]))})


def check_callbacks_get_their_own_states_back(folder):
    saved, loaded = Average(), Average()
    fit("sharded", 3, saved, every(3, folder))
    fit("sharded", 3, loaded, ckpt_path=folder / "step=3.ckpt")
    assert loaded.described() == saved.described()


class WithZero(Module):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.05)


def check_a_partitioned_optimizer_resumes(folder):
    unbroken = fit("ddp", 5, every(3, folder), kind=WithZero)
    resumed = fit("ddp", 5, ckpt_path=folder / "step=3.ckpt", kind=WithZero)
    assert resumed.losses == unbroken.losses[3:]


class Llama(Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 11}
        config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def training_step(self, batch, _):
        tokens = (batch.abs() * 3).long().clamp(max=10)
        return self.model(tokens, labels=tokens).loss


def check_the_final_model_opens_in_from_pretrained(folder):
    module = fit("sharded", 2, every(2, folder), kind=Llama)
    shardkeep.export(module.model, folder / "live")
    stored = {"key": "state_dict.model", "config": module.model.config}
    shardkeep.export(folder / "step=2.ckpt", folder / "stored", **stored)
    for name in ("live", "stored"):
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        assert snapshot(opened) == snapshot(module.model)


def run_checks(checks, folder):
    for check in checks:
        shardkeep.lightning.install()
        check(folder / check.__name__)


def test_the_trainer_on_two_ranks(tmp_path):
    checks = [
        check_lightnings_own_checkpoints_load,
        check_a_failed_save_removes_nothing,
        check_the_best_step_by_a_metric_that_differs_between_ranks,
        check_callbacks_get_their_own_states_back,
        check_a_partitioned_optimizer_resumes,
        check_the_final_model_opens_in_from_pretrained,
    ]
    on_ranks(2, run_checks, checks, tmp_path)


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


class FabricJob:
    def __init__(self, strategy, seed=0):
        rank, size = rank_and_size()
        is_sharded = strategy == "sharded"
        if is_sharded:
            strategy = ModelParallelStrategy(shard, size, 1)
        self.fabric = lightning.Fabric(strategy=strategy, **placement())
        self.fabric.launch()
        torch.manual_seed(seed)
        model = self.fabric.setup_module(network())
        assert {isinstance(each, DTensor) for each in model.parameters()} == {is_sharded}
        optimizer = self.fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.05))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
        torch.manual_seed(10 * seed + rank)

    def train(self, last_step):
        while self.state["step"] < last_step:
            self.fabric.backward(self.state["model"](torch.randn(4, 4)).square().mean())
            self.state["optimizer"].step()
            self.state["optimizer"].zero_grad()
            self.state["schedule"].step()
            self.state["step"] += 1
        return self

    def save(self, path):
        self.fabric.save(path, self.state | {"random": torch.get_rng_state()})
        return self

    def load(self, path):
        torch.set_rng_state(self.fabric.load(path, self.state)["random"])
        return self

    def snapshot(self):
        return snapshot(self.state["model"], self.state["optimizer"]), self.state["step"]


def run_fabric_until_killed(strategy, folder):
    shardkeep.lightning.install()
    job = FabricJob(strategy).train(2).save(folder / "last").train(4)
    with held_saves():
        job.save(folder / "last").train(5)
        die()


def resume_fabric(strategy, folder):
    old = FabricJob(strategy).train(2)
    old.fabric.save(folder / "old", old.state)
    unbroken = FabricJob(strategy).train(6).snapshot()
    shardkeep.lightning.install()
    job = FabricJob(strategy, seed=1)
    job.fabric.load(folder / "old", job.state)
    assert job.snapshot() == old.snapshot()

    with mock.patch.object(dist, "barrier", wraps=dist.barrier) as barrier:
        job.save(folder / "own/job")
        assert not barrier.called
        job.fabric.strategy.save_checkpoint(folder / "own/job", {"step": 2})
        job.fabric.barrier()  # The program's own is never left out.
        assert barrier.call_count == 1

    job = FabricJob(strategy, seed=1).load(folder / "last")
    assert job.state["step"] == 2
    assert job.train(6).snapshot() == unbroken
    with failing_saves():
        job.save(folder / "last")
    assert "unfinished" in refusal_of(job.save, folder / "last")
    assert FabricJob(strategy).load(folder / "last").state["step"] == 2
    buffers = dict(job.state["model"].named_buffers())
    job.fabric.save(folder / "old", job.state | {"buffers": buffers})
    job.fabric.save(folder / "own/value", {"seen": [7 + dist.get_rank()]})
    job.fabric.save(folder / "own/loader", {"data": loader()})
    job.save(folder / "last")  # The exit waits for it.
    return unbroken


def refusal_of(work, *arguments):
    with pytest.raises(shardkeep.Error) as raised:
        work(*arguments)
    return str(raised.value)


def load_into_fabric(folder):
    shardkeep.lightning.install()
    jobs = [FabricJob(each, seed=1) for each in STRATEGIES]
    for job in jobs:
        job.fabric.load(folder / "old", job.state)
    snapshots = [job.snapshot() for job in jobs]
    causes = {"last": "'random' differed", "own/value": "'seen' differed", "own/loader": "repeat"}
    for name, cause in causes.items():
        message = refusal("MISMATCH", jobs[0].fabric.load, folder / name)
        assert cause in message
        assert "install per_rank='first'" in message

    shardkeep.lightning.install(per_rank="first")
    jobs = [FabricJob(each, seed=1) for each in STRATEGIES]
    assert jobs[0].fabric.load(folder / "own/value") == {"seen": [7]}
    return snapshots + [job.load(folder / "last").snapshot() for job in jobs]


@pytest.mark.parametrize(("strategy", "others"), [("sharded", 3), ("ddp", 1)])
def test_a_killed_fabric_resumes_exactly_and_on_other_ranks(strategy, others, tmp_path):
    until_killed(2, run_fabric_until_killed, strategy, tmp_path)
    final, _ = on_ranks(2, resume_fabric, strategy, tmp_path)
    assert names_in(tmp_path) == ["last", "old", "own"]
    assert len(names_in(tmp_path / "last")) == len(names_in(tmp_path / "old"))
    assert on_ranks(others, load_into_fabric, tmp_path) == [[final] * 4] * others


def fail_unheeded(path):
    shardkeep.lightning.install()
    with failing_saves():
        FabricJob("ddp").save(path)


def test_a_failure_that_nobody_waits_for_fails_the_exit(path):
    with pytest.raises(AssertionError) as raised:
        on_ranks(1, fail_unheeded, path)
    assert raised.traceback[-1].locals["process"].exitcode == 1


def test_ranks_that_lightning_spawns_have_the_hook(tmp_path):
    """They do not run the line that installs it."""
    shardkeep.lightning.install()
    try:
        strategy = DDPStrategy(start_method="forkserver")
        trainer = make_trainer(strategy, every(2, tmp_path, save_last=True), devices=2, max_steps=4)
        with mock.patch.dict(os.environ):
            trainer.fit(module := Module(), loader(DataLoader))
        assert names_in(tmp_path / "last.ckpt") == names_in(tmp_path / "step=4.ckpt")
        assert snapshot(Module.load_from_checkpoint(tmp_path / "last.ckpt")) == snapshot(module)
    finally:
        shardkeep.lightning.uninstall()


def fit_on_nodes(strategy, folder, nodes, *callbacks, **options):
    shardkeep.lightning.install()
    local = folder / f"node-{nodes[dist.get_rank()]}"
    often = shardkeep.lightning.TieredCheckpoint(
        folder / "run", every_n_train_steps=3, local=local, upload_every=100
    )
    return fit(strategy, 11, often, *callbacks, **options)


def wait_and_die():
    shardkeep.lightning.wait()
    die()


def train_on_nodes(strategy, folder):
    new = fit_on_nodes(strategy, folder / "new", [0, 1], ckpt_path=folder / "new/run")
    assert len(new.losses) == 11
    fit_on_nodes(strategy, folder, [0, 1], AtStep({8: wait_and_die}))


def resume_on_nodes(strategy, folder):
    assert "has steps" in refusal("ALREADY_EXISTS", fit_on_nodes, strategy, folder, [1, 2])
    beside = every(4, folder / "beside")
    resumed = fit_on_nodes(strategy, folder, [1, 2], beside, ckpt_path=str(folder / "run"))
    assert resumed.trainer.checkpoint_callback is beside
    unbroken = fit(strategy, 11)
    assert resumed.losses == unbroken.losses[6:]
    assert resumed.at_end == unbroken.at_end


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_with_a_local_tier_resumes_exactly_after_losing_a_node(strategy, tmp_path):
    until_killed(2, train_on_nodes, strategy, tmp_path)
    assert names_in(tmp_path / "run") == ["run-id"]
    on_ranks(2, resume_on_nodes, strategy, tmp_path)
    assert names_in(tmp_path / "run") == ["run-id", "step-11"]
