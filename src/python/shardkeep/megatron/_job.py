"""The ranks that make a call, and what all of the calls share."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CheckpointingException

from shardkeep._checkpointer import SINGLE_PROCESS, Group, _seconds, resolve
from shardkeep._core import ErrorCode
from shardkeep._defaults import default_for
from shardkeep._errors import Error
from shardkeep._runtime._calls import PathLike
from shardkeep._runtime._gloo import GlooCommunicator

logger = logging.getLogger("shardkeep")

# As torch_dist has them, so that a checkpoint can be converted either way.
COMMON_KEY = "common_state/shard_0_1"
CONTENT_KEY = "content_metadata"


# `install` sets these two.
timeout = _seconds(None)
compress = False
_communicators: weakref.WeakKeyDictionary[Any, GlooCommunicator] = weakref.WeakKeyDictionary()


class MegatronError(Error, CheckpointingException):  # type: ignore[misc]
    """Whoever catches either of the two catches it."""


@contextlib.contextmanager
def as_megatron_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise MegatronError(error.code, str(error)).with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def _as_lost_contact() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TimeoutError) as cause:
        raise Error(ErrorCode.COMMUNICATION, f"cannot reach the others: {cause}") from cause


def check_local(path: PathLike) -> None:
    if "://" in os.fspath(path):
        raise Error(ErrorCode.UNSUPPORTED, f"{path!r} is not a path of a file system")
    if os.fspath(path).startswith("~"):
        reason = f"Megatron would take {path!r} for a folder named '~'; give the full path"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)


class Job:
    """Making one is collective the first time. Nothing is sent on `group` itself."""

    def __init__(self, group: Group = None) -> None:
        members = resolve(group)
        self.calls = default_for(group, None, timeout)._calls
        self.rank = 0
        self._communicator: GlooCommunicator | None = None
        if members is not SINGLE_PROCESS and members.size() > 1:
            self.rank = dist.get_rank(members)
            if (
                members not in _communicators
            ):  # The engine's own communicator may be busy with a save.
                _communicators[members] = GlooCommunicator.beside(members, timeout)
            self._communicator = _communicators[members]

    def sum(self, number: int) -> int:
        """Over all ranks, modulo 2**64."""
        number %= 1 << 64
        with _as_lost_contact():
            return self._communicator.sum(number, timeout) if self._communicator else number

    def from_first_rank(self, data: bytes) -> bytes:
        with _as_lost_contact():
            return (
                bytes(self._communicator.broadcast(bytearray(data), 0, timeout))
                if self._communicator
                else data
            )
