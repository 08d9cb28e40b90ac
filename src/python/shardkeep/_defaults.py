"""The functions that use a Checkpointer of the package's own."""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from shardkeep._checkpointer import SINGLE_PROCESS, Checkpointer, Group, Timeout, resolve
from shardkeep._runtime._calls import PathLike, Planner
from shardkeep._runtime._options import LoadKeywords, LoadOptions, SaveKeywords
from shardkeep._runtime._reports import LoadReport, OnProgress, Report
from shardkeep._runtime._saving import Saving

if TYPE_CHECKING:
    from typing_extensions import Unpack

# For each group. They must not keep a destroyed group alive, since its store would stay on its
# port. One that is alone only for now must notice when the ranks come, so it is kept apart.
_checkpointers: weakref.WeakKeyDictionary[Any, dict[bool, Checkpointer]]
_lock: threading.RLock


def _start_afresh() -> None:
    global _checkpointers, _lock
    _checkpointers, _lock = weakref.WeakKeyDictionary(), threading.RLock()


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)


def default_for(group: Group, staging_bytes: int | None, timeout: Timeout) -> Checkpointer:
    members, is_alone = resolve(group), group is SINGLE_PROCESS
    with _lock:
        known = _checkpointers.setdefault(members, {})
        if other := known.get(not is_alone):
            other.release()  # So its save has ended, and there is only ever one pool.
        if is_alone not in known:
            known[is_alone] = Checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
        return known[is_alone]._with_limits(staging_bytes, timeout)


def save(
    state: object,
    path: PathLike,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    **keywords: Unpack[SaveKeywords],
) -> Report:
    """Writes `state` to the folder `path`. Every rank calls it. See Checkpointer and its `save`."""
    return default_for(group, staging_bytes, timeout).save(state, path, **keywords)


def save_async(
    state: object,
    path: PathLike,
    *,
    lazy: bool = False,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    **keywords: Unpack[SaveKeywords],
) -> Saving:
    """As `save`, but it writes in the background. See Checkpointer and its `save_async`."""
    return default_for(group, staging_bytes, timeout).save_async(state, path, lazy=lazy, **keywords)


def load(
    state: object,
    path: PathLike,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    **keywords: Unpack[LoadKeywords],
) -> LoadReport:
    """Fills `state` in place from `path`. Every rank calls it. See Checkpointer and its `load`."""
    return default_for(group, staging_bytes, timeout).load(state, path, **keywords)


def gather(
    tensor: Any,
    dst: int = 0,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
) -> Any:
    """A CPU tensor on `dst`, and None elsewhere. Every rank calls it. See `Checkpointer.gather`."""
    return default_for(group, staging_bytes, timeout).gather(tensor, dst)


def read(path: PathLike, *, progress: OnProgress | None = None) -> Any:
    """The whole nested state at `path`, in host memory. It is not collective.

    `path` is a checkpoint of ours, of DCP, of safetensors or torch.save. What was saved as a
    PerRank, or differed between the ranks, comes back as a PerRank with a list of every rank's
    value. A module's buffers and extra state are the first rank's.
    """
    with _lock:
        others = [other for known in _checkpointers.values() for other in known.values()]
    for other in others:
        other._own_calls.finish_saving()
    calls = Checkpointer(SINGLE_PROCESS)._calls
    options = LoadOptions(per_rank="all", progress=progress)
    with calls.turn():
        planner = Planner(lambda root, asks: asks.whole(root) if root.exists else dict)
        return calls.load(planner, path, options)[1]
