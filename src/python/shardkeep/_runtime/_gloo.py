"""The engine's Network over gloo. src/comm/network.h has the contracts."""

from __future__ import annotations

import hashlib
from typing import Any

import torch.distributed as dist

from shardkeep import _core
from shardkeep._core import ErrorCode
from shardkeep._errors import Error
from shardkeep._runtime._addresses import VARIABLE, choose_address
from shardkeep._runtime._link import Introduction, Link, make_device, require_descriptors
from shardkeep._runtime._rendezvous import Rendezvous, duration
from shardkeep._runtime._watchdog import Wait, Watchdog


class GlooNetwork:
    """Making one is collective. The engine's calls return their Error, or None."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._root = dist.PrefixStore("shardkeep", store)
        self.join(timeout)

    @classmethod
    def beside(cls, group: Any, timeout: float) -> GlooNetwork:
        # Groups that were split from one parent may have one name, and so one part of the store.
        members = hashlib.blake2b(repr(dist.get_process_group_ranks(group)).encode(), digest_size=8)
        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore(members.hexdigest(), store)
        return cls(store, dist.get_rank(group), group.size(), timeout)

    def join(self, timeout: float) -> None:
        """Collective. Makes new links to the neighbours."""
        links: dict[int, Link] = {}
        try:
            rendezvous = Rendezvous(self._root, self.rank, self.size, timeout)
            self._store = rendezvous.store
            rendezvous.finish(lambda: self._link_up(links, rendezvous.all_share_loopback, timeout))
        except Error:
            raise
        except (RuntimeError, OSError) as cause:
            reason = f"cannot reach the other ranks through torch.distributed's store: {cause}"
            raise Error(ErrorCode.COMMUNICATION, reason) from cause
        self.ranks_on_host = rendezvous.ranks_on_host
        self._links, self._watchdog = links, Watchdog(self.rank, links)

    @property
    def has_failed(self) -> bool:
        return self._watchdog.verdict is not None

    def set_hurried(self, hurried: bool) -> None:
        self._watchdog.hurried = hurried

    def connect(self, peer: int, timeout: float) -> Error | None:
        if peer in self._links:
            return None
        introduction = Introduction(self._store, self.rank, peer, timeout)
        try:
            require_descriptors(1)
            self._links[peer] = self._link(peer, introduction)
        except (RuntimeError, OSError) as cause:
            verdict = self._watchdog.give_up(self.rank, f"rank {self.rank} cannot connect: {cause}")
            introduction.call_off()
            return verdict
        return None

    def disconnect(self, peer: int) -> None:
        self._links.pop(peer, None)

    def transfer(
        self,
        channel: int,
        to: int,
        sent: memoryview,
        source: int,
        received: memoryview,
        timeout: float,
    ) -> Error | None:
        works, peer = [], source
        try:
            if received:
                works.append((source, self._links[source].receive(received, channel)))
            if sent:
                peer = to
                works.append((to, self._links[to].send(sent, channel)))
            for peer, work in works:
                self._watchdog.begin(channel, wait := Wait(peer, timeout))
                work.wait(duration(wait.limit))
        except RuntimeError:
            return self._watchdog.give_up(peer, f"rank {peer} has died, or closed its connections")
        finally:
            self._watchdog.end(channel)
        return None

    def abandon(self, reason: str) -> None:
        self._watchdog.give_up(self.rank, reason)

    def _link_up(self, links: dict[int, Link], all_are_here: bool, timeout: float) -> None:
        peers = _core.neighbours(self.rank, self.size)
        introductions = {p: Introduction(self._store, self.rank, p, timeout) for p in peers}
        try:
            require_descriptors(len(peers))
            self._address = choose_address(all_are_here)
            self._store.set(f"address/{self.rank}", self._address)
            self._device = make_device(self._address)
            for peer in peers:
                links[peer] = self._link(peer, introductions[peer])
        except Exception:
            for peer in introductions.keys() - links.keys():
                introductions[peer].call_off()
            raise

    def _link(self, peer: int, introduction: Introduction) -> Link:
        try:
            return Link(self._device, introduction, self.rank < peer)
        except RuntimeError as cause:
            theirs = self._store.get(f"address/{peer}").decode()
            raise ConnectionError(
                f"its address {self._address} and rank {peer}'s address {theirs} cannot reach each "
                f"other. Set {VARIABLE} to a network interface that joins the hosts ({cause})"
            ) from cause
