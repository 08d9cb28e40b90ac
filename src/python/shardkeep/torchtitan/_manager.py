"""The subclass of torchtitan's CheckpointManager."""

from __future__ import annotations

import dataclasses
import logging
import posixpath
import shutil
import time
from pathlib import Path
from typing import Any, Literal

import fsspec
import torch
import torch.distributed as dist
from torchtitan.components import checkpointer as stock
from torchtitan.tools import filesystem

from shardkeep import (
    Error,
    ErrorCode,
    FlatState,
    Manager,
    Saving,
    commit_time,
    default_checkpointer,
)
from shardkeep.torchtitan import _states
from shardkeep.torchtitan._states import Flattened

_logger = logging.getLogger("shardkeep")

_CONFIGURATIONS = ("config.json", "generation_config.json")


def _is_in_bucket(folder: str) -> bool:
    return folder.startswith("s3://")


def _is_in_reach(folder: str) -> bool:
    return _is_in_bucket(folder) or not filesystem.is_remote(folder)


def _is_ours(folder: str) -> bool:
    return _is_in_reach(folder) and commit_time(folder) is not None


def _forget_listings(folder: str) -> None:
    """torchtitan lists a bucket through fsspec, which does not see what the engine writes."""
    if _is_in_bucket(folder):
        fsspec.filesystem("s3").invalidate_cache()


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Takes the place of torchtitan's, with the same configuration, folders and retention.

    It resumes from the latest step that is whole, and leaves a step of DCP or a Hugging Face model
    to torchtitan's own loading. Each rank's PyTorch generators are saved too, and are restored on
    the same number of ranks. torchtitan's data loader refuses another data-parallel degree, so
    then put "dataloader" in `exclude_from_loading`.

    With `last_save_in_hf`, torchtitan writes the final model, and this adds the configuration from
    `hf_assets_path`, so that `from_pretrained` opens the folder.

    torchtitan's own manager takes these steps for unfinished ones, and deletes them. Do not go back
    to it in the same folder.

    Raises:
        Error: If the folder is a URL other than s3://, or `per_rank` has another value.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """As torchtitan's, but it saves in the background by default."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        """With "async_with_pinned_mem", saves are lazy. With "disabled", they block."""

        per_rank: Literal["own", "first"] = "own"
        """With "first", a load on another number of ranks gives all of them the first rank's copy
        of what differed. With "own", that is an error, except for the model's buffers."""

        local: str | None = None
        """A folder on each node. A `shardkeep.Manager` with this local tier then keeps the steps,
        and removes only its own. The last step waits until it is in `folder`."""

        copies: int = 2
        """As for that Manager."""

        upload_every: int = 1
        """As for that Manager."""

    folder: str

    def __init__(self, config: Config, **components: Any) -> None:
        folder = filesystem.join(components.get("base_folder", ""), config.folder)
        if not _is_in_reach(folder):
            reason = f"{folder!r} is a URL; shardkeep.torchtitan needs a file system, or s3://"
            raise Error(ErrorCode.UNSUPPORTED, reason, file=folder)
        if config.per_rank not in ("own", "first"):
            reason = f"per_rank is {config.per_rank!r}, not 'own' or 'first'"
            raise Error(ErrorCode.INVALID_ARGUMENT, reason)
        self._mode, self._per_rank = config.async_mode, config.per_rank
        self._saving: Saving | None = None
        self._loaded_step: int | None = None
        # In another mode, it would make a process group for DCP.
        super().__init__(dataclasses.replace(config, async_mode="disabled"), **components)
        if self.folder.startswith("s3:/"):  # fsspec takes a URL as it is spelt.
            self.folder = "s3://" + posixpath.normpath(self.folder[len("s3:") :].lstrip("/"))
        self._run: Manager | None = None
        self._has_saved = False
        tier = {name: getattr(config, name) for name in ("local", "copies", "upload_every")}
        if tier != {"local": None, "copies": 2, "upload_every": 1}:
            if config.purge_exempt is not None:
                raise Error(ErrorCode.UNSUPPORTED, "a local tier cannot honour purge_exempt")
            self._run = Manager(self.folder, keep=self.keep_latest_k, **tier)

    def load(self, step: int = -1) -> bool:
        """As torchtitan's, which would look only into `folder`."""
        chosen = None if self._run is None else self._choose_step(self._run, step)
        if chosen is None or super()._is_resumable_checkpoint(self._create_checkpoint_id(chosen)):
            return bool(super().load(step if chosen is None else chosen))
        self.maybe_wait_for_saving()
        states = self._states_to_load(chosen == 0)
        with torch.no_grad():
            self._load_ours(states, self._create_checkpoint_id(chosen))
            if stock.EMA in self.states and stock.EMA not in states:
                self.states[stock.EMA].load_state_dict({})
        _logger.info("Loaded step %d.", chosen)
        return True

    def _choose_step(self, run: Manager, step: int) -> int | None:
        """To a Manager an exported model is a step too, but no run can resume from that."""
        _forget_listings(self.folder)
        chosen = run.restore(None, None if step == -1 else step)
        while step == -1 and chosen is not None and self._is_export(chosen):
            earlier = [other for other in run.steps() if other < chosen]
            chosen = run.restore(None, earlier[-1]) if earlier else None
        return chosen

    def _is_export(self, step: int) -> bool:
        folder = self._create_checkpoint_id(step)
        return bool(self._is_valid_checkpoint(folder)) and not self._is_resumable_checkpoint(folder)

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: Any,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> None:
        """Returns once the step is durable. The last step always comes here."""
        if to_hf:
            super().dcp_save(state_dict, checkpoint_id, async_mode, enable_garbage_collection, True)
            default_checkpointer().agree("export the model", lambda: self._configure(checkpoint_id))
        elif self._run is not None and stock.OPTIMIZER in state_dict:
            step = self._parse_step(posixpath.basename(checkpoint_id))
            self._run.save(step, self._flatten(state_dict), overwrite=True)
            self._has_saved = True
        else:
            default_checkpointer().save(self._flatten(state_dict), checkpoint_id, overwrite=True)
            if stock.OPTIMIZER in state_dict:
                self._loaded_step = None

    def maybe_wait_for_saving(self) -> None:
        """Returns once the save in the background is durable, or raises its error."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.wait()
            self._loaded_step = None

    def _maybe_wait_for_staging(self) -> None:
        if self._saving is not None:
            self._saving.wait_staged()

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if last_step or self._mode == "disabled":
            if last_step:  # If it has only the model, the step before it is the one to resume from.
                self._finish_uploads()
            is_saved = bool(super()._save(curr_step, last_step))
            if last_step:
                self._finish_uploads()
            return is_saved
        if not self._should_save(curr_step):
            return False
        self._save_in_background(curr_step)
        return True

    def _finish_uploads(self) -> None:
        if self._run is not None and self._has_saved:
            self.maybe_wait_for_saving()
            self._run.upload_latest()
            self._run.wait_uploaded()
            self._has_saved = False

    def _save_in_background(self, step: int) -> None:
        start = time.monotonic()
        self.maybe_wait_for_saving()
        self._purge_stale_checkpoints(saving_step=step)
        state = self._flatten(self._flattened_model_states_sd())
        options: dict[str, Any] = {"lazy": self._mode == "async_with_pinned_mem", "overwrite": True}
        if self._run is None:
            folder = self._create_checkpoint_id(step)
            self._saving = default_checkpointer().save_async(state, folder, **options)
        else:
            self._saving = self._run.save_async(step, state, **options)
            self._has_saved = True
        _logger.info("Step %d held up training for %.2f s.", step, time.monotonic() - start)

    def _flatten(self, states: dict[str, Any]) -> FlatState:
        state = default_checkpointer().agree("collect the state", lambda: Flattened(states).state)
        if stock.OPTIMIZER in states:
            state[_states.RANKS] = dist.get_world_size()
            state[_states.random_key()] = _states.random_states()
        return state

    def _configure(self, folder: str) -> None:
        assets = self.sd_adapter.hf_assets_path
        for name in _CONFIGURATIONS if assets and dist.get_rank() == 0 else ():
            if Path(assets, name).exists():
                shutil.copyfile(Path(assets, name), Path(folder, name))

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        self.maybe_wait_for_saving()
        if from_hf or not _is_ours(checkpoint_id):
            super()._load_checkpoint(
                states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized
            )
        else:
            self._load_ours(states, checkpoint_id)
        if Path(checkpoint_id).parent == Path(self.folder):
            self._loaded_step = self._parse_step(Path(checkpoint_id).name)

    def _load_ours(self, states: dict[str, Any], folder: str) -> None:
        checkpointer, action = default_checkpointer(), f"load {folder!r}"
        flat = checkpointer.agree(
            action, lambda: Flattened(self._flattened_model_states_sd(states))
        )
        buffers = _states.take_buffers(flat.state, states[stock.MODEL].model)
        self._fill(flat.state, folder)
        checkpointer.load(buffers, folder, per_rank="first")
        flat.state.update(buffers)
        generators = FlatState({_states.RANKS: None, _states.random_key(): None})
        if stock.OPTIMIZER in states:
            checkpointer.load(generators, folder, strict=False)

        def hand_over() -> None:
            flat.hand_over()
            model = states[stock.MODEL]
            model.load_state_dict({name: flat.state[name] for name in model.cached_state_dict})
            if generators[_states.RANKS] == dist.get_world_size():
                _states.restore_random_states(generators[_states.random_key()])

        checkpointer.agree(action, hand_over)

    def _fill(self, state: FlatState, folder: str) -> None:
        try:
            default_checkpointer().load(state, folder, per_rank=self._per_rank)
        except Error as error:
            cause, advice, _ = str(error).partition("the per_rank option")
            if not advice:
                raise
            reason = (
                f"{cause}give CheckpointManager.Config per_rank='first' to take the first rank's, "
                "or put its owner in exclude_from_loading"
            )
            raise Error(error.code, reason, error.rank, error.key, error.file) from None

    def _find_load_step(self, folder: str = "", max_step: int | None = None) -> int:
        _forget_listings(folder or self.folder)
        return int(super()._find_load_step(folder, max_step))

    def _should_purge(self) -> bool:
        _forget_listings(self.folder)
        return self._run is None and bool(super()._should_purge())

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return _is_ours(checkpoint_dir) or super()._is_resumable_checkpoint(checkpoint_dir)

    def _is_purge_exempt(self, step: int) -> bool:
        """torchtitan counts an exported model among the steps that it keeps, though no run can
        resume from that. So the step that this run came from stays until it has saved another."""
        return step == self._loaded_step or super()._is_purge_exempt(step)
