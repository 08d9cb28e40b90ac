"""The engine's connection to the other ranks: a gloo group of its own, carrying only CPU tensors.

The group is not registered with torch.distributed. So only its members take part in making it, it
does not disturb the numbering of the trainer's groups, and a save that is under way outlives
`destroy_process_group`.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import pathlib
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error

_GLANCE = datetime.timedelta(seconds=0.1)
# After Ctrl-C, how long a rank waits to fail together with the others. They answer every second.
_HURRIED_SECONDS = 3.0
_BODY, _BULK = range(2)  # Tags.
_SHORT = 504  # Bytes.
_HEAD = struct.Struct(f"<Q{_SHORT}s")


def _host_name() -> str:
    """Containers on one host have different names, but the same kernel."""
    try:
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _over(buffer: bytearray | memoryview) -> Any:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _outlasting(timeout: float) -> datetime.timedelta:
    """For gloo. The engine's own deadlines come first, and are at most four seconds longer."""
    return datetime.timedelta(seconds=min(timeout, 1e8) + 60)


class GlooCommunicator:
    """The engine's Communicator; src/comm/communicator.h has the contracts."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: float,
        original: GlooCommunicator | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.hurried = False
        self._original = original
        self._made_from = (store, rank, size, timeout)
        store = self._meet(dist.PrefixStore("shardkeep", store), timeout)
        self.ranks_on_host = int(store.add(_host_name(), 0))
        self._group = dist.ProcessGroupGloo(store, rank, self.size, timeout=_outlasting(timeout))
        # Or a rank that dropped its group at once would cut off one that is still connecting.
        self.sum(0, timeout)

    @classmethod
    def beside(cls, group: Any, timeout: float) -> GlooCommunicator:
        # Groups that were split from one parent may have one name, and so one part of the store.
        members = hashlib.blake2b(repr(dist.get_process_group_ranks(group)).encode(), digest_size=8)
        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(members.hexdigest(), store)
        try:
            return cls(store, dist.get_rank(group), group.size(), timeout)
        except (RuntimeError, TimeoutError) as cause:
            raise Error(
                ErrorCode.COMMUNICATION,
                f"cannot reach the other ranks: {cause}. Every rank of the group must make each "
                "call; one that saves alone passes group=shardkeep.SINGLE_PROCESS",
            ) from cause

    def duplicate(self) -> GlooCommunicator:
        return GlooCommunicator(*self._made_from, original=self)

    def minimum(self, numbers: list[int], timeout: float) -> list[int]:
        return [int(least) for least in self._swap([numbers] * self.size, timeout).min(axis=0)]

    def sum(self, number: int, timeout: float) -> int:
        return int(self._swap([number] * self.size, timeout).sum())

    def broadcast(self, data: bytearray, root: int, timeout: float) -> bytearray:
        """Most messages are short, and travel with their length."""
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, _outlasting(timeout)
        head = bytearray(_HEAD.pack(len(data), bytes(data[:_SHORT])))
        self._await(self._group.broadcast([_over(head)], options), timeout)
        length, start = _HEAD.unpack(head)
        if length <= _SHORT:
            return bytearray(start[:length])
        if self.rank != root:
            data = bytearray(length)
        self._await(self._group.broadcast([_over(data)], options), timeout)
        return data

    def exchange(
        self, outgoing: dict[int, bytearray], timeout: float
    ) -> list[tuple[int, bytearray]]:
        """The ranks first swap lengths, which also shows that all are there to send and receive."""
        incoming = {self.rank: outgoing.pop(self.rank)} if self.rank in outgoing else {}
        told = [len(outgoing[peer]) + 1 if peer in outgoing else 0 for peer in range(self.size)]
        works = []
        for peer, heard in enumerate(self._swap(told, timeout).tolist()):
            if heard > 0:
                incoming[peer] = bytearray(heard - 1)
            if heard > 1:
                works.append(self._group.recv([_over(incoming[peer])], peer, _BODY))
        works += [self._group.send([_over(d)], peer, _BODY) for peer, d in outgoing.items() if d]
        self._complete(works, timeout)
        return sorted(incoming.items())

    def transfer(
        self, to: int, sent: memoryview, source: int, received: memoryview, timeout: float
    ) -> None:
        works = []
        if received and source == self.rank:
            received[:] = sent
            return
        if received:
            works.append(self._group.recv([_over(received)], source, _BULK))
        if sent:
            works.append(self._group.send([_over(sent)], to, _BULK))
        self._complete(works, timeout)

    def _meet(self, store: Any, timeout: float) -> Any:
        """Waits for all ranks, as making the group would, but not deaf to Ctrl-C.

        Returns a part of the store that is theirs alone. The store may have outlived an earlier try
        of this job. So each rank draws a ticket, and heeds only a rank 0 that has seen it drawn.
        """
        ticket, room, pause = store.add("tickets", 1), None, 0.001
        for _ in self._until(timeout, f"not all {self.size} ranks have come"):
            seen, name = store.add("tickets", 0), ticket
            if self.rank > 0 and room is None:
                offer = store.get("offer") if store.check(["offer"]) else b"0 0"
                seen, name = map(int, offer.split())
            if room is None and seen >= ticket:
                room = dist.PrefixStore(str(name), store)
                if room.add(f"rank {self.rank}", 1) == 1:
                    room.add(_host_name(), 1)
                    room.add("arrived", 1)
            if room is not None and room.add("arrived", 0) == self.size:
                break
            if self.rank == 0:
                store.set("offer", f"{seen} {ticket}")
            time.sleep(pause)
            pause = min(pause * 1.3, 0.2)
        return room

    def _until(self, timeout: float, complaint: str) -> Iterator[None]:
        start = time.monotonic()
        while time.monotonic() - start < (
            min(timeout, _HURRIED_SECONDS) if (self._original or self).hurried else timeout
        ):
            yield
        raise TimeoutError(f"{complaint} in {time.monotonic() - start:.0f} s")

    def _swap(self, rows: list[Any], timeout: float) -> npt.NDArray[np.uint64]:
        """Sends each rank its row, and returns those sent here.

        That is one step, where a reduction in gloo goes twice around a ring of all ranks.
        """
        sent = np.array(rows, dtype=np.uint64)
        received = np.empty_like(sent)
        output, source = (torch.from_numpy(each.view(np.int64)) for each in (received, sent))
        options = dist.AllToAllOptions()
        options.timeout = _outlasting(timeout)
        self._await(self._group.alltoall_base(output, source, [], [], options), timeout)
        return received

    def _await(self, collective: Any, timeout: float) -> None:
        try:
            for _ in self._until(timeout, "another rank has not answered"):
                with contextlib.suppress(RuntimeError):  # A failure is raised again below.
                    collective.wait(_GLANCE)
                if collective.is_completed():
                    break
        except TimeoutError:
            _core.abandon(self._group)  # Its destructor would wait for the collective.
            raise
        collective.wait()

    @staticmethod
    def _complete(works: list[Any], timeout: float) -> None:
        """For sends and receives. A wait that ends early closes the connection, so there is one."""
        for work in works:
            work.wait(datetime.timedelta(seconds=min(timeout, 1e8)))
