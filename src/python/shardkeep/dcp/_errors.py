"""Errors that the callers of DCP catch."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

from torch.distributed.checkpoint.api import CheckpointException

from shardkeep import Error, ErrorCode

# Programs look for these words of DCP's. Each goes before the engine's message that has the second.
_DCP_WORDS = {
    ErrorCode.ALREADY_EXISTS: ("Checkpoint already exists", "already holds"),
    ErrorCode.MISMATCH: ("Size mismatch", "the shapes differ"),
}


class DcpError(Error, CheckpointException):  # type: ignore[misc]
    """Whoever catches either of the two catches it."""

    @property
    def failures(self) -> dict[int, tuple[BaseException, traceback.StackSummary]]:
        """Has the lowest rank that failed, or rank 0 if no one rank is at fault."""
        return {self.rank or 0: (self, traceback.extract_tb(self.__traceback__))}


def as_dcp_error(error: Error) -> DcpError:
    words, sign = _DCP_WORDS.get(error.code, ("", None))
    message = f"{words}: {error}" if sign and sign in str(error) else str(error)
    converted = DcpError(error.code, message, error.rank, error.key, error.file)
    converted.__cause__ = error.__cause__
    return converted.with_traceback(error.__traceback__)


@contextlib.contextmanager
def as_dcp_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise as_dcp_error(error) from error.__cause__


def describe(verb: str, path: str) -> str:
    return f"{verb} {path if '://' in path else os.path.normpath(path)!r}"
