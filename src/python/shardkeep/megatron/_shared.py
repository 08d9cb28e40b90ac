"""What all of the hook's calls share: settings, names and errors."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import datetime
import logging
import os
from collections.abc import Iterator
from traceback import StackSummary
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing import dict_utils
from megatron.core.dist_checkpointing.core import CheckpointingException
from torch.distributed.checkpoint import CheckpointException

import shardkeep
from shardkeep import Error, ErrorCode

PathLike = str | os.PathLike[str]
Timeout = float | datetime.timedelta | None

logger = logging.getLogger("shardkeep")

# As torch_dist has them, so that a checkpoint can be converted either way.
COMMON_KEY = "common_state/shard_0_1"
CONTENT_KEY = "content_metadata"


@dataclasses.dataclass
class Settings:
    timeout: Timeout = None
    compress: bool = False


settings = Settings()  # `install` changes them.


class MegatronError(Error, CheckpointingException):  # type: ignore[misc]
    """Whoever catches either of the two catches it."""


class MismatchError(MegatronError, CheckpointException):  # type: ignore[misc]
    """In Megatron it is PyTorch that finds a key that is not stored, and raises its own."""

    def __init__(self, code: ErrorCode, message: str, *place: Any) -> None:
        plain = Error(code, message, *place)
        CheckpointException.__init__(self, message, {plain.rank or 0: (plain, StackSummary())})
        self.args = plain.args
        self.__dict__.update(plain.__dict__)


def reworded(error: Error, message: str) -> MegatronError:
    kind = MismatchError if error.code is ErrorCode.MISMATCH else MegatronError
    return kind(error.code, message, error.rank, error.key, error.file)


@contextlib.contextmanager
def as_megatron_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise reworded(error, str(error)).with_traceback(error.__traceback__) from None


def own_rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def is_in_bucket(path: PathLike) -> bool:
    return os.fspath(path).startswith("s3:/")  # pathlib keeps one of the two slashes.


def describe(verb: str, path: PathLike) -> str:
    return f"{verb} {path if is_in_bucket(path) else os.path.normpath(path)!r}"


def check_path(path: PathLike) -> None:
    if "://" in os.fspath(path) and not is_in_bucket(path):
        raise Error(ErrorCode.UNSUPPORTED, f"{path!r} is not a path of a file system, or s3://")
    if os.fspath(path).startswith("~"):
        reason = f"Megatron would take {path!r} for a folder named '~'; give the full path"
        raise Error(ErrorCode.INVALID_ARGUMENT, reason)


def with_data(item: Any, data: Any) -> Any:
    """A copy of a ShardedTensor or a factory."""
    item = copy.copy(item)
    item.data = data
    return item


def parts_of(factory: Any, data: Any) -> list[Any]:
    """What the factory would make of `data`."""
    return list(dict_utils.nested_values([with_data(factory, data).build()]))


def flat_state(
    boxes: dict[str, list[shardkeep.Shard]], values: dict[str, Any]
) -> shardkeep.FlatState:
    if both := boxes.keys() & values.keys():
        raise Error(ErrorCode.INVALID_ARGUMENT, f"{min(both)!r} names both a tensor and an object")
    return shardkeep.FlatState(
        {key: shardkeep.Shards(each) for key, each in boxes.items()} | values
    )
