"""Hugging Face's Trainer with shardkeep.transformers."""

import json
import os
import random
import shutil
import threading
from unittest import mock

import numpy as np
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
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
from torch.distributed.fsdp import fully_shard
from transformers.integrations.integration_utils import WandbCallback, WandbLogModel
from transformers.trainer_utils import get_last_checkpoint

import shardkeep
import shardkeep.transformers

ROWS = [{"input_ids": (torch.arange(8) * row + row) % 97} for row in range(40)]
ROWS = [row | {"labels": row["input_ids"]} for row in ROWS]


def llama(dropout=0.2):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 97}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, attention_dropout=dropout, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = tokenizers.models.WordLevel({"?": 0, "<": 1, ">": 2}, unk_token="?")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="<", eos_token=">"
    )


class Recorder(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    """Its state is a history of the random generators that the model does not use."""

    def __init__(self):
        self.draws = []

    def on_step_end(self, args, state, control, **_):
        self.draws = [*self.draws, random.random() + np.random.rand()]

    def state(self):
        return {"args": {}, "attributes": {"draws": self.draws}}


def make_trainer(
    folder, *, fsdp=None, model=None, hook=True, kind=transformers.Trainer, parts=(), **options
):
    """An epoch is 5 steps of 8 rows, on any number of ranks."""
    start_afresh()
    (shardkeep.transformers.install if hook else shardkeep.transformers.uninstall)()
    transformers.logging.disable_progress_bar()
    defaults = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1 if dist.is_initialized() else 2,
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "warmup_steps": 3,
        "data_seed": 7,
        "restore_callback_states_from_checkpoint": True,
    }
    args = transformers.Seq2SeqTrainingArguments(folder, use_cpu=True, **defaults | options)
    parts = {"callbacks": [Recorder()], "eval_dataset": ROWS[:4]} | dict(parts)
    trainer = kind(model or llama(), args, transformers.default_data_collator, ROWS, **parts)
    trainer.remove_callback(transformers.ProgressCallback)
    if fsdp is not None:
        turn_on_fsdp(trainer.accelerator, **fsdp)
        trainer.is_fsdp_enabled = True
    # Accelerate makes one only on GPUs.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=3)
    trainer.accelerator.native_amp = False
    trainer.args.max_grad_norm = 0
    torch.manual_seed(args.process_index)
    return trainer


def outcome(trainer):
    [recorder] = [each for each in trainer.callback_handler.callbacks if type(each) is Recorder]
    return {
        "model": whole(trainer.model),
        "optimizer": whole(trainer.optimizer.state_dict()["state"]),
        "scheduler": trainer.lr_scheduler.state_dict(),
        "scaler": trainer.accelerator.scaler.state_dict(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "draws": recorder.draws,
    }


def train(folder, resume=None, options=()):
    trainer = make_trainer(folder, **dict(options))
    trainer.train(resume)
    assert is_sharded(trainer.model) == (dict(options).get("fsdp") is not None)
    return outcome(trainer)


def resume_killed(root, options, is_named):
    unbroken = train(root / "unbroken", None, options | {"save_strategy": "no"})
    assert len(unbroken["losses"]) == len(unbroken["draws"]) == 8
    assert unbroken["scaler"]["scale"] == 4
    resume = get_last_checkpoint(root / "killed") if is_named else True
    assert train(root / "killed", resume, options) == unbroken


@pytest.mark.parametrize(
    ("ranks", "fsdp", "is_named"),
    [(2, {}, False), (2, FSDP1, True), (2, None, True), (1, None, False)],
    ids=["fsdp2", "fsdp1", "ddp", "alone"],
)
def test_a_killed_run_goes_on_exactly_from_its_only_whole_step(tmp_path, ranks, fsdp, is_named):
    options = {"fsdp": fsdp, "save_total_limit": 1}
    killed_while_saving("checkpoint-8", ranks, train, tmp_path / "killed", None, options)
    assert names_in(tmp_path / "killed") == ["checkpoint-6", "checkpoint-8"]
    if is_named:  # And as if it had been killed between the commit and this file.
        (tmp_path / "killed/checkpoint-6/trainer_state.json").unlink()
    on_ranks(ranks, resume_killed, tmp_path, options, is_named)
    assert names_in(tmp_path / "killed") == ["checkpoint-8"]


class Killer(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            shardkeep.transformers.wait()
            die()


def train_on_nodes(root, nodes, resume, *callbacks, **options):
    parts = {"callbacks": [Recorder(), *callbacks]}
    trainer = make_trainer(root / "run", fsdp={}, parts=parts, save_total_limit=2, **options)
    shardkeep.transformers.install(local=root / f"node-{nodes[dist.get_rank()]}", upload_every=4)
    trainer.train(resume)
    return outcome(trainer)


def resume_on_nodes(root):
    unbroken = train(root / "unbroken", None, {"fsdp": {}, "save_strategy": "no"})
    assert "come to step 6" in refusal("ALREADY_EXISTS", train_on_nodes, root, [1, 2], None)
    assert "option local" in refusal("INVALID_ARGUMENT", train, root / "run", True, {"fsdp": {}})
    with mock.patch.object(Recorder, "on_step_begin", return_value=None) as begun:
        resumed = train_on_nodes(root, [1, 2], True)
    assert begun.call_count == 2, "from step 6"
    assert resumed == unbroken, [k for k in resumed if resumed[k] != unbroken[k]]
    assert "step-8" in names_in(root / "run/tiered")
    assert train_on_nodes(root, [3, 4], root / "run/tiered/step-4") == unbroken
    train(root / "other", None, {"fsdp": {}, "max_steps": 2})
    train_on_nodes(root, [3, 4], root / "other/checkpoint-2", max_steps=4)
    assert shardkeep.Manager(root / "run/tiered").latest() == 4
    assert "on_save of Reader" in refusal(
        "UNSUPPORTED", train_on_nodes, root, [0, 1], None, Reader()
    )


class Reader(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        raise AssertionError("no step may be saved")


def test_a_run_with_a_local_tier_goes_on_exactly_after_losing_a_node(tmp_path):
    until_killed(2, train_on_nodes, tmp_path, [0, 1], None, Killer())
    assert not (tmp_path / "run/tiered/step-6").exists()
    on_ranks(2, resume_on_nodes, tmp_path)
    assert names_in(tmp_path / "run") == ["tiered"]


class Watcher(transformers.TrainerCallback):
    def __init__(self, folder):
        self.folder, self.may_commit, self.seen = folder, threading.Event(), []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(shardkeep.commit_time(self.folder) is not None)
        if state.global_step == 4:
            dist.barrier()
            self.may_commit.set()


class Uploader(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        assert shardkeep.commit_time(f"{args.output_dir}/checkpoint-{state.global_step}")


class Reporter(Watcher, WandbCallback):
    """It has the `on_save` of one that uploads nothing, and does not need the wandb package."""

    _log_model = WandbLogModel.FALSE
    on_train_begin = on_log = on_train_end = lambda *_, **__: None


def save_while_training(root):
    watcher = Reporter(root / "a/checkpoint-2")
    with before_commit("checkpoint-2", lambda: watcher.may_commit.wait(60)):
        make_trainer(root / "a", fsdp={}, max_steps=5, parts={"callbacks": [watcher]}).train()
    assert watcher.seen == [False] * 4 + [True]

    trainer = make_trainer(root / "b", fsdp={}, max_steps=2, parts={"callbacks": [Uploader()]})
    with before_commit("checkpoint-2", lambda: threading.Event().wait(0.2)):
        trainer.train()

    trainer = make_trainer(root / "c", fsdp={}, save_total_limit=1)
    failing = root / "c/checkpoint-4"
    with before_commit("checkpoint-4", lambda: shutil.rmtree(failing, ignore_errors=True)):
        assert "checkpoint-4" in refusal("STORAGE", trainer.train)
    assert trainer.state.global_step == 6


def test_saves_run_behind_training_and_a_failed_one_stops_it_and_removes_nothing(tmp_path):
    on_ranks(2, save_while_training, tmp_path)
    assert names_in(tmp_path / "c") == ["checkpoint-2"]


class Snapshots(transformers.TrainerCallback):
    def __init__(self, *steps):
        self.steps, self.found = steps, {}

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step in self.steps:
            self.found[state.global_step] = whole(model), whole(optimizer.state_dict()["state"])

    on_train_begin = on_step_end


def go_on(folder, resume, fsdp):
    snapshots = Snapshots(3, 6)
    trainer = make_trainer(folder, fsdp=fsdp, model=llama(dropout=0), save_steps=3)
    trainer.add_callback(snapshots)
    trainer.train(resume)
    return snapshots.found, outcome(trainer)["losses"]


def adapter_with_statistics(folder, **options):
    base = llama()
    base.model.norm = torch.nn.BatchNorm1d(8)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    return make_trainer(folder, model=model, max_steps=2, **options)


class PartingWays(transformers.TrainerCallback):
    """The ranks' schedulers differ from the second step on."""

    def on_step_end(self, args, state, control, lr_scheduler, **_):
        lr_scheduler.note = 7 + args.process_index * (state.global_step - 1)


def start_on_two(root):
    trainer = adapter_with_statistics(root / "own", save_steps=1)
    trainer.add_callback(PartingWays())
    trainer.train()
    return go_on(root / "two", None, {}), whole(trainer.model)


def go_on_alone(root):
    def resume(trainer, step):
        return trainer.train(str(root / step)).global_step

    trainer = make_trainer(root / "other", gradient_accumulation_steps=1, max_steps=4)
    message = refusal("MISMATCH", resume, trainer, "two/checkpoint-3")
    assert "had 8 over all ranks and now has 4" in message
    assert "install(exact_samples=False)" in message
    assert whole(trainer.model) == whole(llama())
    shardkeep.transformers.install(exact_samples=False)
    assert resume(trainer, "two/checkpoint-3") == 4
    trainer = make_trainer(root / "other", train_sampling_strategy="group_by_length")
    assert "resume on 2 ranks" in refusal("MISMATCH", resume, trainer, "two/checkpoint-3")

    trainer = adapter_with_statistics(root / "other", save_strategy="no")
    assert resume(trainer, "own/checkpoint-1") == 2
    message = refusal("MISMATCH", resume, trainer, "own/checkpoint-2")
    assert "'scheduler' differed" in message
    assert "install per_rank='first'" in message
    shardkeep.transformers.install(per_rank="first")
    trainer.add_callback(snapshots := Snapshots(2))
    resume(trainer, "own/checkpoint-2")
    assert trainer.lr_scheduler.note == 7
    return go_on(root / "one", f"{root}/two/checkpoint-3", None), snapshots.found[2][0]


def test_another_number_of_ranks_goes_on_with_the_same_samples_and_state_or_fails(tmp_path):
    ((on_two, losses), first), (_, second) = on_ranks(2, start_on_two, tmp_path)
    [((alone, same), loaded)] = on_ranks(1, go_on_alone, tmp_path)
    assert loaded == first != second  # Their running statistics differ.
    shardkeep.export(tmp_path / "own/checkpoint-2", tmp_path / "adapter", key="model")
    assert "norm.running_mean" in " ".join(shardkeep.inspect(tmp_path / "adapter").tensors)
    assert alone[3] == on_two[3]
    assert same == pytest.approx(losses, rel=1e-5)
    back, same = on_ranks(2, go_on, tmp_path / "back", f"{tmp_path}/one/checkpoint-6", {})[0]
    assert back[6] == alone[6]
    assert same == pytest.approx(losses, rel=1e-5)


def take_over(root):
    for name, fsdp in {"ddp": None, "dcp": {"state_dict_type": "SHARDED_STATE_DICT"}}.items():
        options = {"fsdp": fsdp, "max_steps": 4}
        stock = train(root / name, None, options | {"hook": False})
        assert train(root / name, f"{root}/{name}/checkpoint-2", options) == stock
        assert train(root / name, True, options | {"max_steps": 6, "save_total_limit": 3})


def test_the_trainers_own_steps_load_and_are_replaced_and_rotated(tmp_path):
    on_ranks(2, take_over, tmp_path)
    for name in "ddp", "dcp":
        assert names_in(tmp_path / name) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
        assert shardkeep.commit_time(tmp_path / name / "checkpoint-2") is None
        left = " ".join(names_in(tmp_path / name / "checkpoint-4"))
        assert "manifest" in left
        assert not any(word in left for word in ["model", "optimizer", "scheduler", "rng"])


def keep_the_best(folder):
    scores = iter([1, 3, 2, 0])
    trainer = make_trainer(
        folder,
        fsdp={},
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        save_total_limit=2,
        parts={
            "compute_metrics": lambda _: {"score": next(scores)},
            "processing_class": tokenizer(),
        },
    )
    trainer.add_callback(snapshots := Snapshots(4, 8))
    trainer.train()
    weights = {step: model for step, (model, _) in snapshots.found.items()}
    assert is_sharded(trainer.model)
    assert whole(trainer.model) == weights[4] != weights[8]
    with mock.patch.object(trainer.accelerator, "get_state_dict", side_effect=AssertionError):
        trainer.save_model()
    trainer._load_from_checkpoint(f"{folder}/checkpoint-8")
    assert whole(trainer.model) == weights[8]
    return weights


def test_the_best_model_is_kept_and_loaded_and_opens_in_from_pretrained(tmp_path):
    weights = on_ranks(2, keep_the_best, tmp_path)[0]
    assert sorted(each.name for each in tmp_path.glob("*-*")) == ["checkpoint-4", "checkpoint-8"]
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == weights[4]
    shardkeep.export(tmp_path / "checkpoint-8", tmp_path / "last", key="model")
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "last")) == weights[8]
    for folder in tmp_path, tmp_path / "checkpoint-8":
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == ">"
    state = json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-4")


def pretrained():
    return transformers.LlamaForCausalLM.from_pretrained(DATA / "hf-llama-tiny", dtype="float32")


def adapted(seed, vocabulary=None):
    torch.manual_seed(seed)
    base = pretrained()
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["model.norm"], lora_dropout=0.1
    )
    return peft.get_peft_model(base, config)


def train_adapters(root):
    for name, fsdp, vocabulary in [("ddp", None, 100), ("fsdp", {}, None)]:
        options = {"fsdp": fsdp, "max_steps": 3}
        unbroken = train(root / name, None, options | {"model": adapted(0, vocabulary)})
        trainer = make_trainer(root / name, model=adapted(1, vocabulary), **options)
        trainer.train(f"{root}/{name}/checkpoint-2")
        assert outcome(trainer) == unbroken
    assert is_sharded(trainer.model)
    trainer.save_model(root / "final")

    model = adapted(0)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"]))
    trainer = make_trainer(root / "two", model=model, fsdp={}, max_steps=1)
    trainer.train()
    trainer.save_model()  # Only PEFT can write several.
    return unbroken["model"]


def test_an_adapter_is_saved_without_its_base_and_opens_in_peft(tmp_path):
    weights = on_ranks(2, train_adapters, tmp_path)[0]
    for name, has_embeddings in [("fsdp", False), ("ddp", True)]:
        names = " ".join(shardkeep.inspect(tmp_path / name / "checkpoint-3").tensors)
        assert ("lora_A" in names, "k_proj" in names) == (True, False)
        assert ("embed_tokens" in names) == has_embeddings
    assert "lora_A.other" in " ".join(shardkeep.inspect(tmp_path / "two/checkpoint-1").tensors)
    assert "v_proj" in " ".join(shardkeep.inspect(tmp_path / "two/other").tensors)
    shardkeep.export(tmp_path / "ddp/checkpoint-3", tmp_path / "resized", key="model")
    assert "embed_tokens" in " ".join(shardkeep.inspect(tmp_path / "resized").tensors)
    shardkeep.export(tmp_path / "fsdp/checkpoint-3", tmp_path / "step", key="model")
    for name in "final", "step":
        assert whole(peft.PeftModel.from_pretrained(pretrained(), tmp_path / name)) == weights


def shard_by_hand(folder):
    outcomes = []
    for resume in None, f"{folder}/checkpoint-2":
        trainer = make_trainer(folder, model=fully_shard(llama()), max_steps=3)
        trainer.accelerator.prepare_model = lambda model, **_: model
        trainer.train(resume)
        assert is_sharded(trainer.model)
        outcomes.append(outcome(trainer))
    assert outcomes[0] == outcomes[1]
    trainer.save_model()
    return outcomes[0]["model"]


def test_a_model_that_the_program_has_sharded_resumes_and_opens_in_from_pretrained(tmp_path):
    weights = on_ranks(2, shard_by_hand, tmp_path)[0]
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == weights


def save_only_models(folder):
    train(folder, None, {"fsdp": {}, "max_steps": 2})
    options = {"max_steps": 2, "save_only_model": True, "learning_rate": 0.1}
    train(folder / "flat", None, options | {"fsdp": FSDP1})
    return train(folder, None, options | {"fsdp": {}})


def test_a_step_of_save_only_model_opens_in_from_pretrained(tmp_path):
    weights = on_ranks(2, save_only_models, tmp_path)[0]["model"]
    step = tmp_path / "checkpoint-2"
    assert shardkeep.commit_time(step) is None
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(step)) == weights
    flat = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "flat/checkpoint-2")
    torch.testing.assert_close(flat.state_dict(), type(flat).from_pretrained(step).state_dict())


def resume_from_odd_folders(folder):
    fresh = train(folder, True, {"max_steps": 4})  # Its first save was cut short.
    assert len(fresh["losses"]) == 4

    state = folder / "checkpoint-4/trainer_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"save_steps": 5}))
    train(folder, True)
    assert names_in(folder) == [f"checkpoint-{step}" for step in (2, 4, 5, 8)]

    # As if killed between the commit of an overwrite and the file.
    shutil.copy(state, folder / "checkpoint-8")
    os.utime(folder / "checkpoint-8/trainer_state.json", (0, 0))
    train(folder, True, {"save_strategy": "no"})
    assert json.loads((folder / "checkpoint-8" / state.name).read_text())["global_step"] == 8

    (folder / "checkpoint-3").mkdir()
    assert "never finished" in refusal("NOT_FOUND", train, folder, f"{folder}/checkpoint-3")
    (folder / "checkpoint-8/manifest").unlink()
    with pytest.raises(ValueError, match="valid checkpoint"):
        train(folder, True)
    with pytest.raises(ValueError, match="no checkpoint"):
        train(folder / "new", True)


def test_only_a_save_that_was_cut_short_is_passed_over(tmp_path):
    killed_while_saving("checkpoint-2", 1, train, tmp_path)
    on_ranks(1, resume_from_odd_folders, tmp_path)


class WithOwnFiles(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)


def meet_misfits(folder):
    def refused(**options):
        return refusal("UNSUPPORTED", make_trainer, folder, **options)

    assert "save_on_each_node" in refused(save_on_each_node=True)
    assert "overrides _save_optimizer_and_scheduler" in refused(kind=WithOwnFiles)
    trainer = make_trainer(folder)
    trainer.args.push_to_hub = True
    assert "hub_strategy" in refusal("UNSUPPORTED", trainer.train)
    trainer.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    assert "DeepSpeed" in refusal("UNSUPPORTED", trainer.train)
    assert trainer.state.global_step == 0

    assert "'all'" in refusal("INVALID_ARGUMENT", shardkeep.transformers.install, per_rank="all")
    assert train(folder, None, {"kind": transformers.Seq2SeqTrainer, "max_steps": 1})
    assert shardkeep.commit_time(folder / "checkpoint-1")
    shardkeep.transformers.uninstall()
    stock = dict(vars(transformers.Trainer))
    with mock.patch.object(transformers.Trainer, "_load_best_model", mock.Mock()):
        assert "_load_best_model" in refusal("UNSUPPORTED", shardkeep.transformers.install)
    for version in "5.10.1", "6.0.0.dev0":
        with mock.patch.object(transformers, "__version__", version):
            assert version in refusal("UNSUPPORTED", shardkeep.transformers.install)
    assert dict(vars(transformers.Trainer)) == stock


def test_what_the_hook_does_not_fit_is_refused_before_training(tmp_path):
    on_ranks(1, meet_misfits, tmp_path)
