"""What one process can ask about a Shardkeep or torch_dist checkpoint, alone."""

from __future__ import annotations

from typing import Any

from megatron.core.dist_checkpointing import core, mapping

from shardkeep import SINGLE_PROCESS, Checkpointer, Error, ErrorCode, commit_time
from shardkeep.megatron import _release
from shardkeep.megatron._load import Load, load
from shardkeep.megatron._shared import (
    COMMON_KEY,
    CONTENT_KEY,
    PathLike,
    as_megatron_errors,
    check_path,
)
from shardkeep.megatron._stored import Stored, is_ours, refuse_if_replaced


def _list(folder: PathLike) -> Stored:
    check_path(folder)
    refuse_if_replaced(folder, commit_time(folder))
    return Stored(folder, Checkpointer(SINGLE_PROCESS).inspect(folder))


def _without_data(name: str, stored: Stored) -> Any:
    if (tensor := stored.tensors.get(name)) is None:
        return mapping.ShardedObject.empty_from_unique_key(name)
    if isinstance(tensor.dtype, str):
        raise Error(ErrorCode.UNSUPPORTED, f"{name!r}: PyTorch has no dtype for {tensor.dtype}")
    shape = tensor.shape
    return mapping.ShardedTensor(
        name, None, tensor.dtype, shape, shape, (0,) * len(shape), (1,) * len(shape)
    )


def check_is_distributed_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether it is a finished checkpoint, of Shardkeep's or of Megatron's."""
    return bool(checkpoint_dir and is_ours(checkpoint_dir)) or (
        core.maybe_load_config(checkpoint_dir) is not None
    )


def load_common_state_dict(checkpoint_dir: PathLike, cache_metadata: bool = False) -> Any:
    """All that was saved and is not sharded."""
    alone = Checkpointer(SINGLE_PROCESS)  # Unlike the default one, it waits for no save.
    with as_megatron_errors():
        check_path(checkpoint_dir)
        return Load(checkpoint_dir, alone).run({}, "assume_ok_unexpected")[0]


def load_content_metadata(
    checkpoint_dir: PathLike | None = None, *, preloaded_state_dict: Any = None
) -> Any:
    """What `save` was given as `content_metadata`, or None."""
    if preloaded_state_dict is not None:
        return preloaded_state_dict.get(CONTENT_KEY)
    if checkpoint_dir is None:
        raise ValueError("one of checkpoint_dir and preloaded_state_dict is needed")
    return load_common_state_dict(checkpoint_dir).get(CONTENT_KEY)


@_release.called_as_in_megatron
def load_sharded_metadata(checkpoint_dir: PathLike, sharded_strategy: Any = None) -> dict[str, Any]:
    """By key, each whole tensor and each shard of an object, with no data."""
    with as_megatron_errors():
        stored = _list(checkpoint_dir)
        names = [name for name in stored.names if name in stored.tensors or "/shard_" in name]
        if stored.has_common and _release.lists_common_state():
            names.append(COMMON_KEY)
        return {name: _without_data(name, stored) for name in names}


def load_tensors_metadata(checkpoint_dir: PathLike, sharded_strategy: Any = None) -> dict[str, Any]:
    """By key, a ShardedTensor for each whole tensor, with no data."""
    with as_megatron_errors():
        stored = _list(checkpoint_dir)
        return {
            name: _without_data(name, stored) for name in stored.names if name in stored.tensors
        }


def load_plain_tensors(checkpoint_dir: PathLike) -> Any:
    """Every tensor, whole and on the host, beside the common state."""
    return load(load_tensors_metadata(checkpoint_dir), checkpoint_dir, process_group=SINGLE_PROCESS)
