"""Finds the rank that holds up a call, and tells all others.

A rank waits for a neighbour, which may itself be waiting. So when its time is up it pings that
neighbour, and goes on waiting if the answer is "I am waiting too". Only the neighbours of the rank
at fault get no answer. Their verdict spreads over the links, and each rank closes its own after it.
"""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref

from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._runtime._link import Link

_TICK_SECONDS = 0.1
_PONG_SECONDS = 2.0
# After Ctrl-C, how long a rank waits to fail together with the others. They answer every second.
_HURRIED_SECONDS = 3.0


@dataclasses.dataclass
class Wait:
    peer: int
    timeout: float
    start: float = dataclasses.field(default_factory=time.monotonic)
    pinged: float | None = None
    has_pong: bool = False

    @property
    def limit(self) -> float:
        """By then the watchdog has given up, even on a peer that came late and is waiting."""
        return 2 * self.timeout + 2 * _PONG_SECONDS + 1


def _run(reference: weakref.ref[Watchdog], is_needed: threading.Event) -> None:
    while is_needed.wait():
        time.sleep(_TICK_SECONDS)
        if (watchdog := reference()) is None:
            return
        watchdog.tick()
        del watchdog


class Watchdog:
    """Watches the waits on `links`, from a thread of its own. It sleeps while there are none."""

    def __init__(self, rank: int, links: dict[int, Link]) -> None:
        self.hurried = False
        self.verdict: Error | None = None  # Once there is one, the links are of no more use.
        self._rank, self._links = rank, links
        self._waits: dict[int, Wait] = {}  # By channel.
        self._lock = threading.RLock()  # Guards the links' signals.
        self._is_needed = threading.Event()
        arguments = (weakref.ref(self), self._is_needed)
        threading.Thread(target=_run, args=arguments, name="shardkeep-watch", daemon=True).start()
        weakref.finalize(self, self._is_needed.set).atexit = False

    def begin(self, channel: int, wait: Wait) -> None:
        self._waits[channel] = wait
        if not self._is_needed.is_set():
            self._is_needed.set()

    def end(self, channel: int) -> None:
        self._waits.pop(channel, None)

    def give_up(self, rank: int, reason: str) -> Error:
        """Blames `rank`, unless a neighbour has already sent a verdict. Returns the verdict."""
        with self._lock:
            return self.verdict or self._heed_neighbours() or self._spread(rank, reason.encode())

    def tick(self) -> None:
        self._is_needed.clear()
        if not (waits := self._waits.copy()):
            return
        self._is_needed.set()
        with self._lock:
            if self.verdict or self._heed_neighbours():
                return
            for peer, link in self._links.copy().items():
                if (ping := link.ping.take()) and ping[0] in waits:
                    link.pong.send(*ping)
                if (pong := link.pong.take()) and (wait := waits.get(pong[0])):
                    wait.has_pong = wait.has_pong or wait.peer == peer
            for channel, wait in waits.items():
                self._check(channel, wait)

    def _check(self, channel: int, wait: Wait) -> None:
        now = time.monotonic()
        waited = now - wait.start
        if self.hurried and waited > _HURRIED_SECONDS:
            self.give_up(self._rank, f"rank {self._rank} was interrupted")
        elif waited < wait.timeout or (wait.pinged and now < wait.pinged + _PONG_SECONDS):
            return
        elif (wait.pinged and not wait.has_pong) or waited > 2 * wait.timeout + _PONG_SECONDS:
            self.give_up(wait.peer, f"rank {wait.peer} has not answered in {wait.timeout:g} s")
        elif link := self._links.get(wait.peer):
            wait.pinged, wait.has_pong = now, False
            link.ping.send(channel)

    def _heed_neighbours(self) -> Error | None:
        for link in self._links.copy().values():
            if verdict := link.verdict.take():
                return self._spread(*verdict)
        return None

    def _spread(self, rank: int, reason: bytes) -> Error:
        message = reason.rstrip(b"\0").decode(errors="replace")
        self.verdict = Error(ErrorCode.COMMUNICATION, message, rank)
        links = list(self._links.values())
        for link in links:
            link.verdict.send(rank, reason)
        time.sleep(_TICK_SECONDS)  # A connection that is reset may lose what it has just carried.
        for link in links:
            link.close()
        return self.verdict
