"""The functions that use a Checkpointer of the package's own."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shardkeep._checkpointer import SINGLE_PROCESS, Checkpointer, Group, Timeout, resolve
from shardkeep._hub._export import ExportKeywords
from shardkeep._listing import Listing
from shardkeep._runtime._calls import PathLike, Planner
from shardkeep._runtime._include import keep_included
from shardkeep._runtime._options import LoadKeywords, LoadOptions, SaveKeywords
from shardkeep._runtime._reports import LoadReport, OnProgress, Report
from shardkeep._runtime._saving import Saving
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node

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


def default_checkpointer(
    group: Group = None, *, staging_bytes: int | None = None, timeout: Timeout = None
) -> Checkpointer:
    """Returns the Checkpointer that `save`, `load` and `gather` use for `group`.

    A hook that takes it shares one set of connections and one staging pool with the rest of the
    program, and its calls wait for the program's background save. The first call for a group is
    collective, and later ones are cheap. The arguments are as for `Checkpointer`, and the limits
    hold only for calls through the object that is returned.

    If the ranks lose contact, that call fails, and the next one connects afresh. A Checkpointer
    that you make yourself refuses further work instead.
    """
    members, is_alone = resolve(group), group is SINGLE_PROCESS
    with _lock:
        known = _checkpointers.setdefault(members, {})
        if other := known.get(not is_alone):
            other.release()  # So its save has ended, and there is only ever one pool.
        if is_alone not in known:
            known[is_alone] = Checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
            known[is_alone]._own_calls.reconnects = True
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
    """Writes `state` to the folder `path`, and returns once it is durable. Every rank calls it.

    `state` is usually a dict, of modules, optimizers, tensors and plain values.
    `group`, `staging_bytes` and `timeout` are as for `Checkpointer`, and the other keywords as for
    `Checkpointer.save`.
    """
    checkpointer = default_checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
    return checkpointer.save(state, path, **keywords)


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
    """Captures `state`, and writes it to `path` in the background. Every rank calls it.

    `group`, `staging_bytes` and `timeout` are as for `Checkpointer`, and the other keywords as for
    `Checkpointer.save_async`.
    """
    checkpointer = default_checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
    return checkpointer.save_async(state, path, lazy=lazy, **keywords)


def load(
    state: object,
    path: PathLike,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    **keywords: Unpack[LoadKeywords],
) -> LoadReport:
    """Fills `state` in place from the checkpoint at `path`. Every rank calls it.

    The checkpoint may come from any number of ranks, or be of DCP, safetensors or torch.save.
    `group`, `staging_bytes` and `timeout` are as for `Checkpointer`, and the other keywords as for
    `Checkpointer.load`.
    """
    checkpointer = default_checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
    return checkpointer.load(state, path, **keywords)


def export(
    source: object,
    folder: PathLike,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
    **keywords: Unpack[ExportKeywords],
) -> None:
    """Writes a live model, or one in a checkpoint, as a Hugging Face folder. Every rank calls it.

    For example::

        shardkeep.export(model, "final", dtype=torch.bfloat16)
        shardkeep.export("run/step-1000", "earlier", config=model.config)

    `group`, `staging_bytes` and `timeout` are as for `Checkpointer`, and the other keywords as for
    `Checkpointer.export`.
    """
    checkpointer = default_checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
    checkpointer.export(source, folder, **keywords)


def gather(
    tensor: Any,
    dst: int = 0,
    *,
    group: Group = None,
    staging_bytes: int | None = None,
    timeout: Timeout = None,
) -> Any:
    """Assembles `tensor` on the CPU of the rank `dst`, and returns None on the others.

    Every rank calls it. `Checkpointer.gather` says what is assembled, and the keywords are as for
    `Checkpointer`.
    """
    checkpointer = default_checkpointer(group, staging_bytes=staging_bytes, timeout=timeout)
    return checkpointer.gather(tensor, dst)


def _finish_saves() -> None:
    with _lock:
        others = [other for known in _checkpointers.values() for other in known.values()]
    for other in others:
        other._own_calls.finish_saving()


def inspect(path: PathLike) -> Listing:
    """Lists the checkpoint at `path`, in any format that `load` takes. It is not collective.

    For example::

        for name, tensor in shardkeep.inspect("run/step-1000").tensors.items():
            print(name, tensor.dtype, tensor.shape)

    It reads no tensor data, and so finds no damage there; `ckpt-inspect verify` does.

    Raises:
        Error: With the code NOT_FOUND if there is no finished checkpoint, and CORRUPT if its
            index is damaged.
    """
    _finish_saves()
    return Checkpointer(SINGLE_PROCESS).inspect(path)


def read(
    path: PathLike,
    *,
    include: str | Iterable[str] | None = None,
    progress: OnProgress | None = None,
) -> Any:
    """Returns the whole nested state at `path`, in host memory. It is not collective.

    `path` is a checkpoint of Shardkeep, DCP, safetensors or torch.save. What was saved as a
    PerRank, or differed between the ranks, comes back as a PerRank with a list of every rank's
    value. A module's buffers and extra state are the first rank's.

    With `include`, only the keys that match one of those globs are read, such as "model.*". A glob
    is for the whole dotted name that `inspect` lists, and a star also matches dots. One that
    matches nothing is an error. A list that loses some of its first items becomes a dict by index.
    """
    _finish_saves()
    calls = Checkpointer(SINGLE_PROCESS)._calls
    options = LoadOptions(strict=include is None, per_rank="all", progress=progress)
    globs = None if include is None else [include] if isinstance(include, str) else list(include)

    def plan(root: Node, requests: Requests) -> Finish:
        if globs is not None:
            keep_included(root, globs)
        return requests.whole(root) if root.exists else dict

    with calls.turn():
        return calls.load(Planner(plan), path, options)[1]
