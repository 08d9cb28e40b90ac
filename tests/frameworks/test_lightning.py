"""Lightning's Trainer and Fabric on one device, and what the hook refuses."""

import argparse
import contextlib
import dataclasses
import os
import time

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning_job import (
    AtStep,
    Module,
    every,
    fit,
    loader,
    make_trainer,
    names_in,
    network,
    snapshot,
)
from mishaps import failing_saves, held_saves
from ranks import describe, refusal
from torch.utils.data import DataLoader
from torchao.optim import AdamW8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import shardkeep
import shardkeep.lightning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def installed():
    shardkeep.lightning.install()
    yield
    shardkeep.lightning.uninstall()


def save_after_a_step(module, path, **options):
    trainer = make_trainer(max_steps=1, enable_checkpointing=False)
    trainer.fit(module, loader())
    trainer.save_checkpoint(path, **options)
    assert shardkeep.commit_time(path) is not None


@pytest.mark.parametrize(("steps", "validates"), [(-1, 0), (-1, 2), (15, 2)])
def test_a_run_resumes_exactly_between_epochs_that_are_shuffled(steps, validates, tmp_path):
    options = {"data": lambda: loader(DataLoader, shuffle=True), "limit_val_batches": validates}
    options["max_epochs"] = 3 if steps == -1 else None
    unbroken = fit("auto", steps, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), **options)
    resumed = fit("auto", steps, ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    assert resumed.losses == unbroken.losses[5:]
    assert resumed.at_end == unbroken.at_end


@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_old_step_goes_only_once_the_new_one_is_durable(save_last, tmp_path):
    def look():
        assert names_in(tmp_path) == [".step=6.ckpt.unfinished", "last.ckpt", "step=3.ckpt"]
        assert shardkeep.commit_time(tmp_path / "last.ckpt") is not None
        stack.close()
        shardkeep.lightning.wait()
        assert names_in(tmp_path) == ["last.ckpt", "step=6.ckpt"]
        looks.append(shardkeep.read(tmp_path / "last.ckpt")["global_step"])

    looks = []
    with contextlib.ExitStack() as stack:
        events = AtStep({5: lambda: stack.enter_context(held_saves()), 7: look})
        unbroken = fit("auto", 8, events, every(3, tmp_path, save_last=save_last))
    assert looks == [6]
    assert (tmp_path / "last.ckpt").is_symlink() == (save_last == "link")
    resumed = fit("auto", 9, every(3, tmp_path, save_last=save_last), ckpt_path="last")
    assert resumed.losses[:2] == unbroken.losses[6:]
    assert names_in(tmp_path) == ["last.ckpt", "step=9.ckpt"]


def test_a_last_save_that_fails_fails_the_fit(tmp_path):
    with failing_saves(), pytest.raises(shardkeep.Error):
        fit("auto", 2, every(2, tmp_path))
    assert names_in(tmp_path) == []


def test_last_is_copied_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    module = fit("auto", 4, every(2, tmp_path, save_last=True))
    assert snapshot(Module.load_from_checkpoint(tmp_path / "last.ckpt")) == snapshot(module)


def test_last_is_saved_anew_when_the_step_is_not_among_the_best(tmp_path):
    class Worsening(Module):
        def on_train_batch_end(self, *_):
            self.log("age", float(self.global_step))

        on_train_batch_start = on_train_batch_end

    fit("auto", 6, every(2, tmp_path, monitor="age", save_last=True), kind=Worsening)
    assert names_in(tmp_path) == ["last.ckpt", "step=2.ckpt"]
    assert [shardkeep.read(tmp_path / x)["global_step"] for x in names_in(tmp_path)] == [6, 2]


def test_a_name_counts_as_taken_while_its_save_is_under_way(tmp_path):
    with held_saves() as go:
        callback = ModelCheckpoint(tmp_path, "same", every_n_train_steps=2)
        taken = []

        def look():
            taken.append(callback.file_exists(tmp_path / "same.ckpt", trainer))
            go.set()

        trainer = make_trainer("auto", AtStep({2: look}), callback, max_steps=3)
        trainer.fit(Module(), loader())
    assert taken == [True]


def test_a_save_replaces_a_link_and_spares_other_files_and_live_saves(tmp_path):
    fit("auto", 2, every(2, tmp_path, save_last="link"))
    for name, days in ((".dead.unfinished", 2), (".live.unfinished", 0)):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    save_after_a_step(Module(), tmp_path / "last.ckpt")
    assert names_in(tmp_path) == [".live.unfinished", "last.ckpt", "step=2.ckpt"]
    assert shardkeep.read(tmp_path / "step=2.ckpt")["global_step"] == 2

    (tmp_path / "step=2.ckpt/notes.txt").write_text("mine")
    save_after_a_step(Module(), tmp_path / "step=2.ckpt")
    assert shardkeep.read(tmp_path / "step=2.ckpt")["global_step"] == 1
    assert (tmp_path / "step=2.ckpt/notes.txt").read_text() == "mine"


def test_callbacks_that_change_the_checkpoint_work_as_without_the_hook(tmp_path):
    def run(steps, **options):
        callbacks = [WeightAveraging(), EarlyStopping("loss", patience=99), every(3, tmp_path)]
        return fit("auto", steps, *callbacks, **options)

    unbroken = fit("auto", 8, WeightAveraging())
    run(4)
    resumed = run(8, ckpt_path=tmp_path / "step=3.ckpt")
    assert resumed.losses == unbroken.losses[3:]
    assert snapshot(resumed) == snapshot(unbroken)


class Frozen(Module):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["model.0.weight"]
        checkpoint["notes"] = {"a.b": torch.ones(2), "a": {"b": torch.zeros(2)}, (1, 2): [None]}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["model.0.weight"] = torch.zeros(6, 4)
        self.notes = checkpoint["notes"]


def test_a_module_can_change_what_is_saved_and_loaded(path):
    save_after_a_step(Frozen(), path)
    assert "state_dict.model.0.weight" not in shardkeep.inspect(path).tensors
    loaded = Frozen.load_from_checkpoint(path, map_location="cpu")
    assert not loaded.model[0].weight.any()
    notes = {"a.b": torch.ones(2), "a": {"b": torch.zeros(2)}, (1, 2): [None]}
    assert describe(loaded.notes) == describe(notes)


class Quantized(Module):
    def __init__(self):
        super().__init__(width=1024)  # Smaller moments are not quantized.
        self.frozen = torch.nn.Linear(32, 32).requires_grad_(False)
        quantize_(self.frozen, Int8WeightOnlyConfig())

    def configure_optimizers(self):
        return AdamW8bit(self.model.parameters())

    def on_train_start(self):
        """Its tensors have no snapshot."""

    on_train_end = on_train_start


def test_tensor_subclasses_resume_in_place(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        unbroken = fit("auto", 5, every(3, tmp_path), kind=Quantized)
        resumed = fit("auto", 5, ckpt_path=tmp_path / "step=3.ckpt", kind=Quantized)
    assert resumed.losses == unbroken.losses[3:]
    assert resumed.frozen(torch.ones(1, 32)).equal(unbroken.frozen(torch.ones(1, 32)))
    message = refusal("MISMATCH", Quantized.load_from_checkpoint, tmp_path / "step=3.ckpt")
    assert "tensor subclass" in message


class Compiled(Module):
    def __init__(self):
        super().__init__()
        self.spare = torch.compile(torch.nn.Linear(2, 2))


def test_a_compiled_part_keeps_its_names(path):
    save_after_a_step(module := Compiled(), path, weights_only=True)
    assert describe(Compiled.load_from_checkpoint(path).state_dict()) == describe(
        module.state_dict()
    )


@dataclasses.dataclass
class Settings:
    depth: int


def test_hyper_parameters_come_back_if_their_classes_are_allowed(path):
    extra = [argparse.Namespace(rate=0.5), Settings(3), path]
    save_after_a_step(Module(9, extra), path)
    message = refusal("UNSUPPORTED", Module.load_from_checkpoint, path, weights_only=False)
    assert "Settings" in message
    assert "add_safe_globals" in message
    with torch.serialization.safe_globals([Settings]):
        assert Module.load_from_checkpoint(path).hparams == {"width": 9, "extra": extra}
    assert len(fit("auto", 2, ckpt_path=path, kind=lambda: Module(9)).losses) == 1


def test_a_model_among_the_hyper_parameters_is_left_out(path):
    with pytest.warns(UserWarning, match=r"\['extra'\] are not saved"):
        save_after_a_step(Module(extra=network()), path)
    assert Module.load_from_checkpoint(path).hparams.extra is None


def test_the_tuner_gets_its_model_back(tmp_path):
    module = Module()
    before = snapshot(module)
    trainer = make_trainer(default_root_dir=tmp_path, max_steps=9, enable_checkpointing=False)
    Tuner(trainer).lr_find(module, loader(), num_training=3, update_attr=False)
    assert snapshot(module) == before
    assert names_in(tmp_path) == []


def test_fabric_filters_and_returns_what_was_not_asked_for(path):
    fabric, model = lightning.Fabric(accelerator="cpu"), network()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "step": 3, "losses": {"a": [torch.ones(2)]}}
    fabric.save(path, state)
    expected = state | {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert describe(fabric.load(path)) == describe(expected)

    fabric.save(path, state, filter={"model": lambda name, _: name.startswith("0.")})
    other = {"model": network(), "step": 0, "new": 7}
    assert "'new' is not stored" in refusal("MISMATCH", fabric.load, path, other)
    assert list(fabric.load(path, other, strict=False)) == ["optimizer", "losses"]
    assert (other["step"], other["new"]) == (3, 7)
    assert other["model"][0].weight.equal(model[0].weight)
    assert not other["model"][3].weight.equal(model[3].weight)

    fabric.save(path, {"model": model.state_dict()})
    fabric.load(path, {"model": (fresh := network())})
    assert snapshot(fresh) == snapshot(model)

    shardkeep.save(model, path, overwrite=True)
    assert "use shardkeep.load" in refusal("MISMATCH", fabric.load, path)
    fabric.load_raw(path, other["model"])
    assert snapshot(other["model"]) == snapshot(model)


class Versioned(torch.nn.Linear):
    _version = 3

    def _load_from_state_dict(self, tensors, prefix, metadata, *others):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(tensors, prefix, metadata, *others)


def test_load_hooks_are_told_the_version_that_was_saved(path):
    fabric = lightning.Fabric(accelerator="cpu")
    saved, in_place, by_hand = (torch.nn.Sequential(Versioned(2, 2)) for _ in range(3))
    fabric.save(path, {"model": saved})
    fabric.load(path, {"model": in_place})
    by_hand.load_state_dict(fabric.load(path)["model"])
    assert in_place[0].loaded_version == by_hand[0].loaded_version == 3


def test_saves_can_block(tmp_path):
    shardkeep.lightning.install(background=False)
    seen = []
    events = AtStep({4: lambda: seen.extend(names_in(tmp_path))})
    with held_saves():
        fit("auto", 5, events, every(2, tmp_path, save_last=True))
    assert seen == ["last.ckpt", "step=4.ckpt"]


def test_the_package_is_hooked_under_its_other_name_too(path):
    import pytorch_lightning
    from pytorch_lightning.demos.boring_classes import BoringModel

    shardkeep.lightning.install()
    trainer = make_trainer(package=pytorch_lightning, max_steps=1, default_root_dir=path)
    trainer.fit(model := BoringModel())
    best = trainer.checkpoint_callback.best_model_path
    assert shardkeep.commit_time(best) is not None
    assert snapshot(BoringModel.load_from_checkpoint(best)) == snapshot(model)


def test_what_does_not_fit_is_refused_before_training(tmp_path, monkeypatch):
    class OwnFormat(DDPStrategy):
        def save_checkpoint(self, *_):
            raise AssertionError

    assert "OwnFormat" in refusal("UNSUPPORTED", make_trainer, OwnFormat())
    plugins = [AsyncCheckpointIO()]
    assert "AsyncCheckpointIO" in refusal("UNSUPPORTED", make_trainer, plugins=plugins)
    assert "is a URL" in refusal("UNSUPPORTED", fit, "auto", 1, every(99, "memory://run"))
    logger = CSVLogger(tmp_path)
    logger._log_model = True  # As those of Weights & Biases and MLflow have it.
    assert "log_model" in refusal("UNSUPPORTED", fit, "auto", 1, every(99, tmp_path), logger=logger)
    assert "'all'" in refusal("INVALID_ARGUMENT", shardkeep.lightning.install, per_rank="all")
    monkeypatch.setattr(lightning.pytorch, "__version__", "2.7.0")
    assert "is 2.7.0" in refusal("UNSUPPORTED", shardkeep.lightning.install)
