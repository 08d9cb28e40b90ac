"""The one exception that Shardkeep raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._paths import Key, quoted


class Error(RuntimeError):
    """A collective call raises the same one on every rank. `code` says what kind it is."""

    __module__ = "shardkeep"

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class UnfitError(Exception):
    """What is wrong with one object. Whoever knows where it is in the state makes it an Error."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.UNSUPPORTED) -> None:
        super().__init__(reason)
        self.code = code


def as_error(cause: BaseException, subject: str = "") -> Error:
    """`cause`, said of `subject`. An Error already names its own."""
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
    return Error(code, f"{subject}: {reason}" if subject else reason)


def naming(key: Key, work: Callable[[], Any]) -> Any:
    """Does `work`, and makes whatever it raises an Error about `key`."""
    try:
        return work()
    except Error:
        raise
    except Exception as cause:
        raise as_error(cause, quoted(key)) from cause


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
