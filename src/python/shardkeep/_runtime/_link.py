"""A connection between two ranks, which is a gloo group of just those two.

One group of all ranks would keep state for each of them, even if it connected lazily, and would
close all its connections when one wait timed out.

The group is not registered with torch.distributed. So it does not disturb the numbering of the
trainer's groups, and a save that is under way outlives `destroy_process_group`.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._runtime._rendezvous import duration

CHANNELS = 2  # They are gloo's first tags.
_PING, _PONG, _VERDICT, _NEVER_SENT = range(CHANNELS, CHANNELS + 4)
_CONNECT_SECONDS = 30


@contextlib.contextmanager
def _batch_policy() -> Iterator[None]:
    """For this thread, and for good for those that it starts meanwhile. It is only a hint."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def make_device(address: str) -> Any:
    """A listening socket and a thread, which all links of a rank share."""
    # TORCH_GLOO_LAZY_INIT would make it unfit for sharing.
    options = {"lazy_init": False} if "TORCH_GLOO_LAZY_INIT" in os.environ else {}
    # Gloo's thread spins while another has a link's lock. If it took the core from that one on
    # waking, it would spin for a whole time slice. With the batch policy it waits its turn.
    with _batch_policy():
        return dist.ProcessGroupGloo.create_device(hostname=address, **options)


def require_descriptors(count: int) -> None:
    """Raises OSError unless so many more files can be open. Without them, gloo would abort."""
    with contextlib.ExitStack() as files:
        for _ in range(count + 8):
            files.enter_context(open(os.devnull))


class Introduction(dist.Store):  # type: ignore[misc]
    """The store in which gloo sets one end's address and gets the other's. It leaves no keys."""

    def __init__(self, store: Any, rank: int, peer: int, timeout: float) -> None:
        super().__init__()
        self._store, self._timeout = store, duration(timeout)
        self._own_key, self._peers_key = f"{rank} to {peer}", f"{peer} to {rank}"
        self._own: dict[str, bytes] = {}

    def call_off(self) -> None:
        """Spares the peer its wait."""
        self._store.set(self._own_key, "called off")

    def set(self, key: str, value: bytes) -> None:
        self._own[key] = value
        self._store.set(self._own_key, value)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        if any(key not in self._own for key in keys):
            self._store.wait([self._peers_key], self._timeout)

    def get(self, key: str) -> bytes:
        if key in self._own:
            return self._own[key]
        value = bytes(self._store.get(self._peers_key))
        self._store.delete_key(self._peers_key)
        if value == b"called off":
            raise ConnectionError("it has given up")
        return value


class Signal:
    """A short message that is sent without waiting, and that the peer looks for when it likes."""

    def __init__(self, group: Any, tag: int, layout: str) -> None:
        self._group, self._tag = group, tag
        self._layout = struct.Struct(f"<?{layout}")
        self._sending: Any = None
        self._expect()

    def send(self, *fields: object) -> None:
        frame = torch.frombuffer(bytearray(self._layout.pack(True, *fields)), dtype=torch.uint8)
        with contextlib.suppress(RuntimeError):  # The link is closed.
            self._sending = self._group.send([frame], 1 - self._group.rank(), self._tag)

    def take(self) -> tuple[Any, ...] | None:
        # Gloo cannot say whether a receive has ended, but the first byte shows that it has begun.
        if not self._frame[0]:
            return None
        fields = None
        with contextlib.suppress(RuntimeError):
            self._receiving.wait(duration(1))
            fields = self._layout.unpack(self._frame)[1:]
            self._expect()
        return fields

    def _expect(self) -> None:
        self._frame = bytearray(self._layout.size)
        frame = torch.frombuffer(self._frame, dtype=torch.uint8)
        self._receiving = self._group.recv([frame], 1 - self._group.rank(), self._tag)


class Link:
    """Both ends make it at the same time. What fails in gloo raises RuntimeError."""

    def __init__(self, device: Any, introduction: Introduction, is_lower: bool) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [device], duration(_CONNECT_SECONDS)
        options._threads = 0  # Those are for collectives.
        self._peer = int(is_lower)
        self._group = dist.ProcessGroupGloo(introduction, 1 - self._peer, 2, options)
        self.ping = Signal(self._group, _PING, "B")  # Are you waiting too, on this channel?
        self.pong = Signal(self._group, _PONG, "B")  # I am.
        self.verdict = Signal(self._group, _VERDICT, "i500s")  # The rank at fault, and why.

    def send(self, data: memoryview, channel: int) -> Any:
        return self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._peer, channel)

    def receive(self, data: memoryview | bytearray, channel: int) -> Any:
        return self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], self._peer, channel)

    def close(self) -> None:
        """Fails all sends and receives, at both ends. Gloo does that when any wait times out."""
        with contextlib.suppress(RuntimeError):
            self.receive(bytearray(1), _NEVER_SENT).wait(duration(0.001))
