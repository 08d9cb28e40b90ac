"""The one exception that Shardkeep raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._paths import Key, dotted, quoted


class Error(RuntimeError):
    """What Shardkeep raises. A collective call raises the same one on every rank.

    Attributes:
        code: What kind of error it is.
        rank: The rank that failed, or the lowest one if several did. It is None if no one rank is
            at fault, as when the ranks' shards leave a gap in a tensor.
        key: The dotted name of the tensor or value concerned, or the first of several, or None.
        file: The path of the file or folder concerned, or None.
    """

    __module__ = "shardkeep"

    def __init__(
        self,
        code: ErrorCode,
        message: str,
        rank: int | None = None,
        key: str | None = None,
        file: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.rank = rank
        self.key = key
        self.file = file

    def __str__(self) -> str:
        return str(self.args[1])


class UnfitError(Exception):
    """What is wrong with one object. Whoever knows where it is in the state makes it an Error."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.UNSUPPORTED) -> None:
        super().__init__(reason)
        self.code = code


def reworded(error: Error, message: str) -> Error:
    return Error(error.code, message, error.rank, error.key, error.file)


def as_error(cause: BaseException, key: Key | None = None) -> Error:
    """`cause`, said of `key`. An Error already names its own."""
    if isinstance(cause, Error):
        return cause
    if isinstance(cause, UnfitError):
        code, reason = cause.code, str(cause)
    elif isinstance(cause, RecursionError):
        code, reason = ErrorCode.INVALID_ARGUMENT, "it contains itself, or is nested too deep"
    elif isinstance(cause, MemoryError):
        code, reason = ErrorCode.OUT_OF_MEMORY, "out of memory"
    elif isinstance(cause, Exception):
        code, reason = ErrorCode.INVALID_ARGUMENT, f"{type(cause).__name__}: {cause}"
    else:
        code, reason = ErrorCode.INTERRUPTED, "interrupted"
    if key is None:
        return Error(code, reason)
    return Error(code, f"{quoted(key)}: {reason}", key=dotted(key) or None)


def naming(key: Key, work: Callable[[], Any]) -> Any:
    """Does `work`, and makes whatever it raises an Error about `key`."""
    try:
        return work()
    except Error:
        raise
    except Exception as cause:
        raise as_error(cause, key) from cause


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
