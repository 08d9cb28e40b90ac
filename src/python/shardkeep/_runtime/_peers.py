"""The small collectives that the package makes by itself, on the engine's connections."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardkeep._core import ErrorCode
from shardkeep._errors import Error

if TYPE_CHECKING:
    from shardkeep._runtime._gloo import GlooCommunicator


@contextlib.contextmanager
def _as_communication_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TimeoutError) as cause:
        raise Error(ErrorCode.COMMUNICATION, f"cannot reach the others: {cause}") from cause


class Peers:
    """The ranks of one Checkpointer. `gloo` is None if this process is the only one."""

    def __init__(self, gloo: GlooCommunicator | None, timeout: float) -> None:
        self._gloo = gloo
        self._timeout = timeout

    def sum(self, number: int) -> int:
        """Of unsigned numbers, modulo 2**64. The engine must be idle."""
        if self._gloo is None:
            return number
        with _as_communication_errors():
            return self._gloo.sum(number, self._timeout)

    def from_first_rank(self, data: bytes) -> bytes:
        """The engine must be idle."""
        if self._gloo is None:
            return data
        with _as_communication_errors():
            return bytes(self._gloo.broadcast(bytearray(data), 0, self._timeout))

    def all(self, flag: bool) -> bool:
        """Whether `flag` is true on every rank. A save may be running in the background.

        gloo matches collectives by their order, which two threads cannot keep alike on all ranks.
        It matches transfers by a tag of their own, and a save makes none. In each round a rank
        tells the one twice as far away as before, so log2(ranks) rounds reach all.
        """
        gloo, distance = self._gloo, 1
        while gloo is not None and distance < gloo.size:
            to, source = (gloo.rank + distance) % gloo.size, (gloo.rank - distance) % gloo.size
            told, heard = memoryview(bytearray([flag])), memoryview(bytearray(1))
            with _as_communication_errors():
                gloo.transfer(to, told, source, heard, self._timeout)
            flag, distance = flag and bool(heard[0]), distance * 2
        return flag
