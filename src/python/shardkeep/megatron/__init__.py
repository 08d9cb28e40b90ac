"""Megatron-Core's distributed checkpoints, on Shardkeep's engine.

To switch a job over::

    import shardkeep.megatron

    shardkeep.megatron.install()

The other functions have the signatures of those in `megatron.core.dist_checkpointing`, and work
with nothing patched.
"""

from shardkeep.megatron._hooks import install, uninstall
from shardkeep.megatron._load import load
from shardkeep.megatron._queries import (
    check_is_distributed_checkpoint,
    load_common_state_dict,
    load_content_metadata,
    load_plain_tensors,
    load_sharded_metadata,
    load_tensors_metadata,
)
from shardkeep.megatron._queue import AsyncQueue
from shardkeep.megatron._save import save

__all__ = [
    "AsyncQueue",
    "check_is_distributed_checkpoint",
    "install",
    "load",
    "load_common_state_dict",
    "load_content_metadata",
    "load_plain_tensors",
    "load_sharded_metadata",
    "load_tensors_metadata",
    "save",
    "uninstall",
]
