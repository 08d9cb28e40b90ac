"""Chooses the network address at which the other ranks reach this one."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

from shardkeep import _core

VARIABLE = "GLOO_SOCKET_IFNAME"

# What NCCL tries in turn if NCCL_SOCKET_IFNAME is not set.
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")

Interfaces = list[tuple[str, str]]  # Names and addresses.


def _matching(pattern: str, interfaces: Interfaces) -> Iterator[str]:
    """As in NCCL, `pattern` lists prefixes, or whole names after '='. A '^' before it negates."""
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    listed = tuple(name for name in pattern.split(",") if name)
    for name, address in interfaces:
        if listed and (name in listed if is_exact else name.startswith(listed)) != excludes:
            yield address


def _of_host_name(interfaces: Interfaces) -> Iterator[str]:
    own = [address for _, address in interfaces if not ipaddress.ip_address(address).is_loopback]
    with contextlib.suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(socket.gethostname(), None):
            if address in own:
                yield str(address)


def _candidates(all_are_here: bool, interfaces: Interfaces) -> Iterator[str]:
    if all_are_here:
        yield from _matching("=lo", interfaces)
    yield from _matching(os.environ.get("NCCL_SOCKET_IFNAME", ""), interfaces)
    yield from _of_host_name(interfaces)
    for pattern in _NCCL_DEFAULTS:
        yield from _matching(pattern, interfaces)


def choose_address(all_are_here: bool) -> str:
    """`all_are_here` says that the ranks share a loopback interface, and need no other."""
    # An IPv6 address with a scope, such as "fe80::1%eth0", means nothing on another host.
    interfaces = [(name, at) for name, at in _core.network_interfaces() if "%" not in at]
    names = os.environ.get(VARIABLE)
    found = _matching(f"={names}", interfaces) if names else _candidates(all_are_here, interfaces)
    if address := next(found, None):
        return address
    known = ", ".join(dict(interfaces)) or "none"
    raise OSError(f"{VARIABLE} is {names!r}, and the interfaces that have an address are: {known}")
