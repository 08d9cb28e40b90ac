"""What a checkpoint of Megatron's holds, be it ours or torch_dist."""

from __future__ import annotations

import contextlib
import os
import pathlib
from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._defaults import read
from shardkeep._errors import Error
from shardkeep._runtime._calls import PathLike
from shardkeep._state._requests import Finish, Requests
from shardkeep._state._stored import Node
from shardkeep.megatron._job import COMMON_KEY
from shardkeep.megatron._objects import Rebuilder

_THEIR_MARK = "metadata.json"


def is_ours(folder: PathLike) -> bool:
    return os.path.exists(os.path.join(folder, "manifest"))


def _refuse_if_replaced(folder: pathlib.Path) -> None:
    """Megatron's own save leaves our files where they are."""
    with contextlib.suppress(FileNotFoundError):
        is_newer = (folder / _THEIR_MARK).stat().st_mtime > (folder / "manifest").stat().st_mtime
        if is_newer and (folder / ".metadata").exists():
            raise Error(
                ErrorCode.INVALID_ARGUMENT,
                f"{str(folder)!r} has a Shardkeep checkpoint and a later one of torch_dist; remove "
                "its 'manifest' to load the second, or its 'metadata.json' to load the first",
            )


def base_key(name: str) -> str:
    """That of a ShardedObject, from the name of one of its shards."""
    return name.partition("/shard_")[0]


class Stored:
    """`leaves` are the tensors and the shards of objects, without the common state."""

    def __init__(self, folder: PathLike, root: Node, requests: Requests) -> None:
        _refuse_if_replaced(pathlib.Path(folder))
        self._root, self._requests = root, requests
        self._rebuild = Rebuilder()
        self._old_common = None
        old_file = os.path.join(folder, "common.pt")  # Older versions keep the common state there.
        if COMMON_KEY not in root.children and os.path.exists(old_file):
            self._old_common = read(old_file)
        others = {COMMON_KEY, *(self._old_common or ())}
        self.leaves = {
            name: node
            for name, node in root.children.items()
            if isinstance(name, str) and node.entry is not None and name not in others
        }

    def ask_for_object(self, name: str) -> Finish:
        """It is stored in a list of one."""
        stored = self._requests.value(self._root[name], None)
        return lambda: self._rebuild(stored()[0])

    def ask_for_common(self) -> Callable[[], Any]:
        if self._old_common is not None:
            return lambda: self._rebuild(self._old_common)
        return self.ask_for_object(COMMON_KEY)
