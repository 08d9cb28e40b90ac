"""What a checkpoint of Megatron's holds, be it ours or torch_dist."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

import shardkeep
from shardkeep import Error, ErrorCode
from shardkeep.megatron import _files, _release
from shardkeep.megatron._shared import COMMON_KEY, PathLike, check_path, logger

SAFE_CLASSES = "megatron.core.safe_globals:SAFE_GLOBALS"

_THEIR_MARK = "metadata.json"
_OLD_COMMON_FILE = "common.pt"  # Older versions of Megatron keep the common state there.


def is_ours(folder: PathLike) -> bool:
    """False for a path that only Megatron can reach, such as one of the multi-storage client."""
    try:
        check_path(folder)
    except Error:
        return False
    return shardkeep.commit_time(folder) is not None


def refuse_if_replaced(folder: PathLike, committed: float | None) -> None:
    """Megatron's own save leaves our files where they are. `committed` is our `commit_time`."""
    files = _files.path_of(folder)
    with contextlib.suppress(FileNotFoundError):
        is_newer = committed is not None and (files / _THEIR_MARK).stat().st_mtime > committed
        if is_newer and (files / ".metadata").exists():
            raise Error(
                ErrorCode.INVALID_ARGUMENT,
                f"{str(folder)!r} has a Shardkeep checkpoint and a later one of torch_dist; remove "
                "its 'manifest' to load the second, or its 'metadata.json' to load the first",
            )


def base_key(name: str) -> str:
    """That of a ShardedObject, from the name of one of its shards."""
    return name.partition("/shard_")[0]


class Rebuilder:
    """Makes the objects that `torch.load(weights_only=True)` or Megatron allows. The others stay
    Opaque, with one warning for each class."""

    def __init__(self) -> None:
        self._allowed = [*_release.find(SAFE_CLASSES), *torch.serialization.get_safe_globals()]
        self._refused: set[str] = set()

    def __call__(self, item: Any) -> Any:
        return shardkeep.from_opaque(item, self._allowed, self._warn)

    def _warn(self, name: str) -> None:
        if name not in self._refused:
            self._refused.add(name)
            logger.warning(
                "%s is left as a shardkeep.Opaque; if you trust it, allow it with "
                "torch.serialization.add_safe_globals",
                name,
            )


class Stored:
    """A listing in Megatron's terms.

    `names` are those of the tensors and the shards of objects, without the common state, and `keys`
    are what Megatron calls them. `old_common` is the common state if it has a file of its own.
    """

    def __init__(self, folder: PathLike, listing: shardkeep.Listing) -> None:
        self.tensors = listing.tensors
        self.has_common = COMMON_KEY in listing.keys
        self.old_common = None
        try:
            if not self.has_common:
                self.old_common = shardkeep.read(os.path.join(folder, _OLD_COMMON_FILE))
        except Error as error:
            if error.code is not ErrorCode.NOT_FOUND:
                raise
        others = {COMMON_KEY, *(self.old_common or ())}
        self.names = [
            name for name, key in listing.keys.items() if key == (name,) and name not in others
        ]
        self.keys = {base_key(name) for name in self.names}
