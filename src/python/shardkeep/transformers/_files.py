"""The files that lie beside a step's checkpoint, for the Trainer and for people."""

from __future__ import annotations

import copy
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState, TrainerState

import shardkeep

TRAINER_STATE = "trainer_state.json"

_log = logging.getLogger("shardkeep")


def processor_of(trainer: Any) -> Any:
    """The tokenizer or the like that the Trainer saves with a model, or None."""
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


def processor_files(trainer: Any) -> dict[Path, bytes]:
    """A tokenizer is slow to save, and cannot be saved by one thread while another uses it."""
    if (processor := processor_of(trainer)) is None:
        return {}
    with tempfile.TemporaryDirectory() as name:
        processor.save_pretrained(name)
        files = [file for file in Path(name).rglob("*") if file.is_file()]
        return {file.relative_to(name): file.read_bytes() for file in files}


def _configurations(model: Any) -> list[tuple[str, Any]]:
    """Copies that have `save_pretrained`, each with its subfolder."""
    if adapters := getattr(model, "peft_config", None):
        found = [("" if name == "default" else name, config) for name, config in adapters.items()]
    else:
        found = [("", getattr(model, name, None)) for name in ("config", "generation_config")]
    return [(name, copy.deepcopy(each)) for name, each in found if hasattr(each, "save_pretrained")]


def _trainer_state_text(trainer: Any) -> str:
    """It also brings the callbacks' states in `trainer.state` up to date."""
    owners = [*trainer.callback_handler.callbacks, trainer.control]
    stateful = [each for each in owners if isinstance(each, ExportableState)]
    trainer.state.stateful_callbacks |= TrainerState(stateful_callbacks=stateful).stateful_callbacks
    fields = TrainerState.__dataclass_fields__
    return json.dumps({name: getattr(trainer.state, name) for name in fields})


def _indented(text: str) -> str:
    return json.dumps(json.loads(text), indent=2, sort_keys=True) + "\n"


def _write_trainer_state(folder: Path, text: str) -> None:
    with (folder / TRAINER_STATE).open("w") as file:
        file.write(_indented(text))
        file.flush()
        os.fsync(file.fileno())


class SideFiles:
    """Those of one step, as they were when its save began."""

    def capture(self, trainer: Any, ready: dict[Path, bytes]) -> None:
        self.trainer_state = _trainer_state_text(trainer)
        self._configurations, self._ready = _configurations(trainer.model), ready

    def write(self, folder: Path) -> None:
        """The trainer's state comes last, as in a stock save, for whoever watches the folder."""
        for name, data in self._ready.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for subfolder, configuration in self._configurations:
            try:
                configuration.save_pretrained(folder / subfolder)
            except ValueError as error:  # The step is whole without it.
                _log.warning("%r lacks a configuration that is not valid: %s", str(folder), error)
        _write_trainer_state(folder, self.trainer_state)


def recover_trainer_state(folder: Path, is_readable: bool) -> None:
    """The file follows the commit, so a crash can leave none, or that of a step it replaced.

    One that is newer than the commit stays, since people edit it.
    """
    file = folder / TRAINER_STATE
    if is_readable and file.stat().st_mtime >= (shardkeep.commit_time(folder) or 0):
        return
    stored = {"trainer_state": ""}
    shardkeep.Checkpointer(shardkeep.SINGLE_PROCESS).load(stored, folder)
    text = stored["trainer_state"]
    if not is_readable or file.read_text() != _indented(text):  # A copy may be read-only.
        _write_trainer_state(folder, text)
