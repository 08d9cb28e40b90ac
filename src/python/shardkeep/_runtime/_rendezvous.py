"""How the ranks find each other through a torch.distributed store.

Each rank makes a fixed number of store operations, and its waits block in the store.

The store may have outlived an earlier try of the job, with the keys of ranks that are long dead. So
the keys of a rendezvous belong to a numbered generation, and a rank that finds its own key there
ends that generation. The ranks pass two barriers: the dead may fill the first, but not the second.
"""

from __future__ import annotations

import concurrent.futures
import datetime
import json
import os
import pathlib
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardkeep._core import ErrorCode
from shardkeep._errors import Error

_BARRIERS = ("arrived", "confirmed", "connected")
# The outcome of a barrier is one of these, or else the rank at fault and a message, in JSON.
_PASSED, _STALE = "passed", "stale"
_GRACE_SECONDS = 30


def duration(seconds: float) -> datetime.timedelta:
    """For PyTorch, some of whose waits overflow after 24 days."""
    return datetime.timedelta(seconds=min(seconds, 2e6))


def _in_background(work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """A wait in the store or in gloo is deaf to Ctrl-C, and must not keep the process alive."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardkeep-rendezvous", daemon=True).start()
    return future


def _is_tcp(store: Any) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


class Rendezvous:
    """Making one waits for all ranks. If it or `finish` fails, all raise the same Error."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._root, self._rank, self._size, self._timeout = store, rank, size, timeout
        # A TCP client does nothing else while it waits. PyTorch can clone one from version 2.8 on.
        self._waiter = store.clone() if _is_tcp(store) and hasattr(store, "clone") else store
        self._waits_exclusively = _is_tcp(store) and self._waiter is store

        # Containers on one host have different names, but the same kernel.
        host = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        loopback = f"{host} {os.readlink('/proc/self/ns/net')}"
        while not self._enter([host, loopback]):
            pass
        self.ranks_on_host: int = self.store.add(host, 0)
        self.all_share_loopback: bool = self.store.add(loopback, 0) == size

    def finish(self, connect: Callable[[], None]) -> None:
        """Returns once `connect` has returned on all ranks."""

        def connect_and_arrive() -> None:
            try:
                connect()
            except Exception as cause:
                self._fail(self._rank, f"rank {self._rank} cannot connect to the others: {cause}")
            else:
                self._arrive("connected")

        connecting = _in_background(connect_and_arrive)
        if self._waits_exclusively:
            connecting.result()
        self._await("connected")
        connecting.result()

    def _enter(self, counters: list[str]) -> bool:
        """False if the generation is stale."""
        self._generation = self._root.compare_set("generation", "", "0").decode()
        self.store: Any = dist.PrefixStore(self._generation, self._root)
        if self.store.add(f"entered/{self._rank}", 1) > 1:
            self._end(_STALE)
            return False
        for counter in counters:
            self.store.add(counter, 1)
        for barrier in _BARRIERS[:2]:
            self._arrive(barrier)
            if self._await(barrier) == _STALE:
                return False
        return True

    def _arrive(self, barrier: str) -> None:
        self.store.set(f"{barrier}/{self._rank}", "1")
        if self.store.add(f"{barrier}/count", 1) == self._size:
            if barrier == "confirmed":
                self._start_next_generation()
            self.store.compare_set(barrier, "", _PASSED)

    def _await(self, barrier: str) -> str:
        waiter = dist.PrefixStore(self._generation, self._waiter)

        def wait() -> bytes:
            grace = 0 if self._waits_exclusively else _GRACE_SECONDS
            waiter.wait([barrier], duration(self._timeout + grace))
            return bytes(waiter.get(barrier))

        waiting = _in_background(wait)
        try:
            concurrent.futures.wait([waiting], self._timeout)
        except BaseException:
            if not self._waits_exclusively:
                self._fail(self._rank, f"rank {self._rank} was interrupted")
                concurrent.futures.wait([waiting], 1)
            raise
        if not waiting.done() and self.store.add("timeouts", 1) == 1:
            self._name_the_missing(barrier)
        outcome = (self.store.get(barrier) if waiting.exception() else waiting.result()).decode()
        if outcome in (_PASSED, _STALE):
            return str(outcome)
        rank, message = json.loads(outcome)
        raise Error(ErrorCode.COMMUNICATION, f"cannot reach the other ranks: {message}", rank)

    def _name_the_missing(self, barrier: str) -> None:
        missing = (r for r in range(self._size) if not self.store.check([f"{barrier}/{r}"]))
        rank = next(missing, self._rank)
        message = f"rank {rank} has not {barrier} in {self._timeout:g} s"
        if barrier != "connected":
            message += (
                ". Every rank of the group must make each call; one that saves alone passes "
                "group=shardkeep.SINGLE_PROCESS"
            )
        self._fail(rank, message)

    def _fail(self, rank: int, message: str) -> None:
        self._end(json.dumps([rank, message]))

    def _end(self, outcome: str) -> None:
        """The first outcome that a barrier gets stands."""
        self._start_next_generation()
        for barrier in _BARRIERS:
            self.store.compare_set(barrier, "", outcome)

    def _start_next_generation(self) -> None:
        self._root.compare_set("generation", self._generation, str(int(self._generation) + 1))
