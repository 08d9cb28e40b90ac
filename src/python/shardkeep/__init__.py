"""Saves and loads the sharded state of distributed training.

For example::

    state = {"model": model, "optimizer": optimizer, "step": step}
    shardkeep.save(state, "run/step-1000")  # On every rank.
    shardkeep.load(state, "run/step-1000")  # In place, on any number of ranks.
"""

from shardkeep import _core
from shardkeep._checkpointer import SINGLE_PROCESS, Checkpointer
from shardkeep._core import ErrorCode
from shardkeep._defaults import (
    default_checkpointer,
    export,
    gather,
    inspect,
    load,
    read,
    save,
    save_async,
)
from shardkeep._errors import Error
from shardkeep._listing import Listing, TensorInfo, commit_time
from shardkeep._manager import Manager
from shardkeep._memory import MemoryInfo, memory_info
from shardkeep._opaque import from_opaque, to_opaque
from shardkeep._runtime._reports import LoadReport, Progress, Report, RestoreReport, SweepReport
from shardkeep._runtime._saving import Saving
from shardkeep._state._types import register_type
from shardkeep._wrappers import Computed, FlatState, Opaque, PerRank, Shard, Shards

__version__: str = _core.version

__all__ = [
    "SINGLE_PROCESS",
    "Checkpointer",
    "Computed",
    "Error",
    "ErrorCode",
    "FlatState",
    "Listing",
    "LoadReport",
    "Manager",
    "MemoryInfo",
    "Opaque",
    "PerRank",
    "Progress",
    "Report",
    "RestoreReport",
    "Saving",
    "Shard",
    "Shards",
    "SweepReport",
    "TensorInfo",
    "commit_time",
    "default_checkpointer",
    "export",
    "from_opaque",
    "gather",
    "inspect",
    "load",
    "memory_info",
    "read",
    "register_type",
    "save",
    "save_async",
    "to_opaque",
]
