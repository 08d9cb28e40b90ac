"""Saves and loads the steps of one Trainer."""

from __future__ import annotations

import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from shardkeep import Error, ErrorCode, Manager, PerRank
from shardkeep.accelerate import Saver, Steps, random_state, set_random_state
from shardkeep.transformers import _files, _weights

_log = logging.getLogger("shardkeep")

STEPS = Steps(
    prefix="checkpoint-",
    last_file=_files.TRAINER_STATE,
    stock_mark="scheduler.pt",
    stock_files=(
        "model*.safetensors*",
        "adapter_model.*",
        "pytorch_model*",
        "optimizer*",
        "scheduler.pt",
        "scaler.pt",
        "training_args.bin",
    ),
    late_files=("rng_state*.pth",),
)


def _choose(named: Path | None, root: Path) -> int | None:
    """The step to take in place of `named`, or of the latest. None if the run never saved one."""
    folders = list(STEPS.folders(root).values())
    if named is not None and [named] != folders[:1]:
        reason = f"the save to {str(named)!r} never finished"
        raise Error(ErrorCode.NOT_FOUND, reason, file=str(named))
    latest = STEPS.latest(root)
    if latest is None and not (folders and all(map(STEPS.was_cut_short, folders))):
        reason = f"{str(root)!r} has no checkpoint whose save has finished"
        raise Error(ErrorCode.NOT_FOUND, reason, file=str(root))
    return latest


def _why_samples_differ(trainer: Any, saved: dict[str, Any]) -> str | None:
    """With the remedy. The Trainer finds its place in the data from the number of steps."""
    args = trainer.args
    if args.ignore_data_skip:  # The program has asked to start the epoch again.
        return None
    old, new = saved["total_batch_size"], trainer.get_total_train_batch_size(args)
    if old != new:
        return (
            f"a step had {old} over all ranks and now has {new}; change the batch size or the "
            "gradient accumulation to match"
        )
    is_regrouped = args.train_sampling_strategy == "group_by_length" and trainer.state.epoch % 1
    if is_regrouped and saved["ranks"] != trainer.accelerator.num_processes:
        return (
            "group_by_length orders an epoch by each rank's share of a step; resume on "
            f"{saved['ranks']} ranks"
        )
    return None


class Run:
    """One call of `train`. The methods are collective, but for `restore_random_state`."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._with_embeddings: bool | None = None
        self._processor_files: dict[Path, bytes] = {}
        self._random_state: dict[str, Any] | None = None
        self.resumed: str | None = None  # A step of ours, whose model loads with its optimizer.
        # The Trainer reads its state from a file, so for a tiered step `resumed` is this folder.
        self._stand_in: tempfile.TemporaryDirectory[str] | None = None
        self._tiered_step: Path | None = None
        self._has_saved_to_tier = False

    def close(self) -> None:
        if self._stand_in is not None:
            self._stand_in.cleanup()

    def is_ours(self, trainer: Any, folder: str) -> bool:
        return folder == self.resumed or bool(
            self._saver.ask_first_rank(
                trainer.accelerator, f"load {folder!r}", lambda: STEPS.is_ours(Path(folder))
            )
        )

    def find_step(self, trainer: Any, wanted: Any) -> str | None:
        """The whole step that `resume_from_checkpoint=wanted` stands for, ready to be resumed."""

        def ask(work: Any) -> Any:
            return self._saver.ask_first_rank(trainer.accelerator, "resume", work)

        named = None if wanted is True else Path(wanted)
        if step := self._find_tiered_step(trainer, named):
            stored = {"trainer_state": ""}
            self._saver.load(trainer.accelerator, stored, step)
            self._stand_in, self._tiered_step = tempfile.TemporaryDirectory(), step
            self.resumed = self._stand_in.name
            Path(self.resumed, _files.TRAINER_STATE).write_text(stored["trainer_state"])
            return self.resumed
        if named is None and not ask(lambda: len(STEPS.folders(Path(trainer.args.output_dir)))):
            raise ValueError(f"{trainer.args.output_dir!r} has no checkpoint to resume from")
        folder = named or Path(trainer.args.output_dir)
        # `get_last_checkpoint` names the highest folder, even if a kill cut its save short.
        if named is None or ask(lambda: STEPS.was_cut_short(named)):
            root = named.parent if named else folder
            if (number := ask(lambda: _choose(named, root))) is None:
                _log.warning("starting afresh, since no save to %r ever finished", str(root))
                return None
            folder = root / f"{STEPS.prefix}{number}"
        if self.is_ours(trainer, str(folder)):
            ask(lambda: _files.recover_trainer_state(folder, STEPS.has_last_file(folder)))
            self.resumed = str(folder)
        return str(folder)

    def refuse_to_start_afresh(self, trainer: Any) -> None:
        """A script that asks `get_last_checkpoint` whether to resume sees no tiered step."""
        if (run := self._tiered_run(trainer)) and (latest := run.latest()) is not None:
            step = run.path_of(latest)
            raise Error(
                ErrorCode.ALREADY_EXISTS,
                f"this run has come to step {latest}; pass resume_from_checkpoint=True or, to "
                f"start afresh, remove what {str(step.parent)!r} holds",
                file=str(step),
            )

    def _tiered_run(self, trainer: Any) -> Manager | None:
        keep = max(trainer.args.save_total_limit or 0, 0) or None
        return self._saver.tiered_run(trainer.accelerator, Path(trainer.args.output_dir), keep)

    def _find_tiered_step(self, trainer: Any, named: Path | None) -> Path | None:
        """`get_last_checkpoint` sees no tiered step, so the latest `checkpoint-N` means the latest
        of all."""
        root = Path(trainer.args.output_dir)
        if named is None:
            self._saver.refuse_to_miss_tier(trainer.accelerator, root)
        if (run := self._tiered_run(trainer)) is None:
            return None
        number = re.fullmatch(r"step-(\d+)", named.name) if named else None
        if named and number and named.absolute() == run.path_of(int(number[1])):
            run.restore(None, int(number[1]))
            return named
        ask = self._saver.ask_first_rank
        is_latest = named is None or ask(
            trainer.accelerator,
            "resume",
            lambda: [named.absolute()] == list(STEPS.folders(root.absolute()).values())[:1],
        )
        if not is_latest or (step := run.restore(None)) is None:
            return None
        other = ask(trainer.accelerator, "resume", lambda: STEPS.latest(root))
        if other is not None and step <= other:
            return None
        if named is not None:
            _log.warning("resuming from step %d, which is later than %r", step, str(named))
        return run.path_of(step)

    def save(self, trainer: Any, folder: Path) -> None:
        self._note_best(trainer, folder)
        accelerator, model = trainer.accelerator, trainer.model
        with_embeddings = _weights.is_adapted(model) and self._needs_embeddings(trainer)
        best = Path(trainer.state.best_model_checkpoint or folder).absolute()
        folder, limit = folder.absolute(), max(trainer.args.save_total_limit or 0, 0) or None
        files = _files.SideFiles()

        def collect() -> dict[str, Any]:
            state = {
                "model": _weights.weights_of(model, with_embeddings),
                "optimizer": trainer.optimizer,
                "scheduler": trainer.lr_scheduler,
                "random": PerRank(random_state(accelerator.device)),
                "trainer": {
                    "ranks": accelerator.num_processes,
                    "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
                    "total_batch_size": trainer.get_total_train_batch_size(trainer.args),
                    "has_embeddings": with_embeddings,
                },
            }
            if accelerator.is_main_process:
                self._processor_files = self._processor_files or _files.processor_files(trainer)
                files.capture(trainer, self._processor_files)
                state["trainer_state"] = files.trainer_state
            return state

        def finish() -> None:
            STEPS.remove_stock_state(folder)
            files.write(folder)
            STEPS.rotate(folder, limit, best)

        is_trial = folder.parent != Path(trainer.args.output_dir).absolute()
        run, step = None if is_trial else self._tiered_run(trainer), trainer.state.global_step
        if run is None or trainer.state.best_global_step == step:
            self._saver.start(accelerator, collect, folder, finish)
            return
        if not self._has_saved_to_tier and self._tiered_step is None:
            self._saver.wait_on_all_ranks(accelerator)
            run.abandon_after(step - 1)  # The run may have gone back to a `checkpoint-N`.
        self._has_saved_to_tier = True
        self._saver.start_step(accelerator, collect, run, step, overwrite=True)

    def _note_best(self, trainer: Any, folder: Path) -> None:
        """The best evaluation may have been at a step that was not saved."""
        state = trainer.state
        best = folder.with_name(f"{STEPS.prefix}{state.best_global_step}")
        if not state.best_global_step or state.best_model_checkpoint == str(best):
            return
        if best == folder or self._saver.ask_first_rank(
            trainer.accelerator, "find the best step", lambda: STEPS.is_whole(best)
        ):
            state.best_model_checkpoint = str(best)

    def _needs_embeddings(self, trainer: Any) -> bool:
        if self._with_embeddings is None:
            self._with_embeddings = not self._saver.ask_first_rank(
                trainer.accelerator,
                "find the base model",
                lambda: _weights.has_base_vocabulary(trainer.model),
            )
        return self._with_embeddings

    def load_model(self, trainer: Any, folder: str, model: Any) -> None:
        weights = _weights.weights_of(model, self._facts(trainer, folder)["has_embeddings"])
        self._saver.load(trainer.accelerator, {"model": weights}, self._source(folder))

    def load_all(self, trainer: Any, folder: str, exact_samples: bool) -> None:
        accelerator, saved = trainer.accelerator, self._facts(trainer, folder)
        source = str(self._source(folder))
        if exact_samples and (cause := _why_samples_differ(trainer, saved)):
            raise Error(
                ErrorCode.MISMATCH,
                f"cannot resume from {source!r}: the Trainer would repeat or skip samples, since "
                f"{cause}, or call shardkeep.transformers.install(exact_samples=False)",
                file=source,
            )
        state = {
            "model": _weights.weights_of(trainer.model, saved["has_embeddings"]),
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
        }
        random = PerRank(None)
        # One rank's on all would give them the same dropout and noise.
        if saved["ranks"] == accelerator.num_processes:
            state["random"] = random
        self._saver.load(accelerator, state, self._source(folder))
        self._random_state = random.value
        if accelerator.scaler is not None and saved["scaler"]:
            accelerator.scaler.load_state_dict(saved["scaler"])

    def restore_random_state(self, trainer: Any) -> bool:
        """Whether `load_all` had found one for this rank."""
        if self._random_state is not None:
            set_random_state(self._random_state, trainer.accelerator.device)
        return self._random_state is not None

    def _source(self, folder: str) -> Path:
        return self._tiered_step if self._tiered_step and folder == self.resumed else Path(folder)

    def _facts(self, trainer: Any, folder: str) -> Any:
        small: dict[str, Any] = {"trainer": None}
        self._saver.load(trainer.accelerator, small, self._source(folder))
        return small["trainer"]
