"""What one process can ask about a Shardkeep or torch_dist checkpoint, alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megatron.core.dist_checkpointing import core, mapping

from shardkeep._checkpointer import SINGLE_PROCESS, Checkpointer
from shardkeep._runtime._calls import PathLike, Planner
from shardkeep._runtime._options import LoadOptions
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Entry, Node
from shardkeep._torch import _dtypes
from shardkeep.megatron._job import CONTENT_KEY, as_megatron_errors, check_local
from shardkeep.megatron._load import load
from shardkeep.megatron._stored import Stored, is_ours


def _ask(folder: PathLike, question: Callable[[Stored], Finish]) -> Any:
    def planner(root: Node, requests: Requests) -> Finish:
        return question(Stored(folder, root, requests))

    calls = Checkpointer(SINGLE_PROCESS)._calls
    with as_megatron_errors(), calls.turn():
        check_local(folder)
        return calls.load(Planner(planner), folder, LoadOptions(per_rank="first"))[1]


def _leaves_of(folder: PathLike) -> dict[str, Node]:
    leaves: dict[str, Node] = _ask(folder, lambda stored: lambda: stored.leaves)
    return leaves


def _without_data(name: str, node: Node) -> Any:
    if node.entry is not Entry.TENSOR:
        return mapping.ShardedObject.empty_from_unique_key(name)
    shape = tuple(_dtypes.counted_shape(node.code, node.shape))
    dtype = _dtypes.torch_dtype(node.code)
    return mapping.ShardedTensor(
        name, None, dtype, shape, shape, (0,) * len(shape), (1,) * len(shape)
    )


def check_is_distributed_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether it is a finished checkpoint, of Shardkeep's or of Megatron's."""
    return bool(checkpoint_dir and is_ours(checkpoint_dir)) or (
        core.maybe_load_config(checkpoint_dir) is not None
    )


def load_common_state_dict(checkpoint_dir: PathLike, cache_metadata: bool = False) -> Any:
    """All that was saved and is not sharded."""
    return _ask(checkpoint_dir, Stored.ask_for_common)


def load_content_metadata(
    checkpoint_dir: PathLike | None = None, *, preloaded_state_dict: Any = None
) -> Any:
    """What `save` was given as `content_metadata`, or None."""
    if preloaded_state_dict is not None:
        return preloaded_state_dict.get(CONTENT_KEY)
    if checkpoint_dir is None:
        raise ValueError("one of checkpoint_dir and preloaded_state_dict is needed")
    return load_common_state_dict(checkpoint_dir).get(CONTENT_KEY)


def load_sharded_metadata(checkpoint_dir: PathLike, sharded_strategy: Any = None) -> dict[str, Any]:
    """By key, each whole tensor and each shard of an object, with no data."""
    return {
        name: _without_data(name, node)
        for name, node in _leaves_of(checkpoint_dir).items()
        if node.entry is Entry.TENSOR or "/shard_" in name
    }


def load_tensors_metadata(checkpoint_dir: PathLike, sharded_strategy: Any = None) -> dict[str, Any]:
    """By key, a ShardedTensor for each whole tensor, with no data."""
    leaves = _leaves_of(checkpoint_dir).items()
    return {name: _without_data(name, node) for name, node in leaves if node.entry is Entry.TENSOR}


def load_plain_tensors(checkpoint_dir: PathLike) -> Any:
    """Every tensor, whole and on the host, beside the common state."""
    return load(load_tensors_metadata(checkpoint_dir), checkpoint_dir, process_group=SINGLE_PROCESS)
