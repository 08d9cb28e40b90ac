"""Megatron's own small files, which it keeps in a bucket through the multi-storage client."""

from __future__ import annotations

import importlib
import os
import pathlib
from collections.abc import Callable
from typing import Any

import torch

import shardkeep
from shardkeep import ErrorCode
from shardkeep.megatron import _release
from shardkeep.megatron._shared import MegatronError, PathLike, is_in_bucket

FEATURE = "megatron.core.msc_utils:MultiStorageClientFeature"


def _client() -> Any:
    feature = _release.find(FEATURE)
    return feature.import_package() if feature.is_enabled() else None


def path_of(name: PathLike) -> Any:
    """Like a `pathlib.Path`."""
    return (_client() or pathlib).Path(os.fspath(name))


def needing_msc(name_of: Any) -> Any:
    """Without it, Megatron would keep the number of the last step in a local folder named "s3:"."""

    def checked(checkpoints_path: Any, *more: Any, **options: Any) -> Any:
        if is_in_bucket(checkpoints_path) and not _client():
            raise MegatronError(
                ErrorCode.UNSUPPORTED,
                f"Megatron cannot keep its own small files in {checkpoints_path!r}; install "
                f"multi-storage-client and boto3, and {_release.how_to_enable_msc()}",
            )
        return name_of(checkpoints_path, *more, **options)

    return checked


def deleting_in_buckets(stock: Any) -> Any:
    """Megatron's own deletes only from a file system. The manifest goes first."""

    def delete(save_path: str, iteration_to_delete: int, *more: Any, **options: Any) -> None:
        if not is_in_bucket(save_path):
            stock(save_path, iteration_to_delete, *more, **options)
            return
        name_of = _release.find(f"{_release.CALLS}:get_checkpoint_name")
        folder = name_of(save_path, iteration=iteration_to_delete, return_base_dir=True)
        if shardkeep.commit_time(folder) is not None:
            _client().delete(f"{folder}/manifest")
        _client().delete(f"{folder}/", recursive=True)

    return delete


# Megatron reads these two on rank 0, and broadcasts them as objects.
def read_train_state(train_state_filename: str) -> Any:
    state = _release.find(f"{_release.SMALL_FILES}:TrainState")()
    with path_of(train_state_filename).open("rb") as file:
        state.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    return state


def run_config_reader(steps: list[Callable[[Any], Any]]) -> Any:
    def read_run_config(run_config_filename: str) -> Any:
        yaml = importlib.import_module("yaml")
        with path_of(run_config_filename).open("rb") as file:
            config = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        for step in steps:
            config = step(config)
        return config

    return read_run_config
