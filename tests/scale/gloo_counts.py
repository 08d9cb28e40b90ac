"""Counts what real Python ranks open and send. Given numbers of ranks, it prints a row for each."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import on_ranks, refusal

import shardkeep
from shardkeep._runtime._gloo import GlooNetwork


def record_store_operations():
    """The list gets each one's name. Gloo's own go through Python too: see Introduction."""
    names = []

    def recording(name, method):
        def call(*arguments):
            names.append(name)
            return method(*arguments)

        return call

    for name in ("set", "get", "add", "wait", "check", "compare_set", "delete_key"):
        setattr(dist.Store, name, recording(name, getattr(dist.Store, name)))
    return names


def count_sockets():
    targets = []
    for file in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            targets.append(os.readlink(file))
    return sum(target.startswith("socket:") for target in targets)


def record_messages():
    """The list gets the sender, the receiver and the length of each message that gloo is given."""
    trace, transfer = [], GlooNetwork.transfer

    def recording(network, channel, to, sent, source, received, timeout):
        trace.extend([(source, network.rank, len(received))] if received else [])
        trace.extend([(network.rank, to, len(sent))] if sent else [])
        return transfer(network, channel, to, sent, source, received, timeout)

    GlooNetwork.transfer = recording
    return trace


def small_workload():
    """As in workloads.cc."""
    shape, offset = (dist.get_world_size(), 4), (dist.get_rank(), 0)
    state = {f"weight{i}": shardkeep.Shard(torch.ones(1, 4), shape, offset) for i in range(300)}
    state |= {"step": 1000, "generator": shardkeep.PerRank(bytes(2500))}
    return dict(sorted(state.items()))  # Another order would be stored as a note.


def trace_saves(folder, trace):
    """The messages of a first and of a repeated save. A step that is slow adds heartbeats, so each
    is the shortest of three tries."""
    tries = []
    for number in range(3):
        checkpointer = shardkeep.Checkpointer(staging_bytes=4 << 20)
        tries.append([])
        for _ in range(2):
            trace.clear()
            checkpointer.save(small_workload(), folder / str(number), overwrite=True)
            tries[-1].append(list(trace))
    return [min(saves, key=len) for saves in zip(*tries, strict=True)]


def count_idle_messages(folder, trace):
    """For each second in which the last rank waits in vain to see the checkpoint's folder."""
    own = folder / str(dist.get_rank() == dist.get_world_size() - 1)
    own.mkdir(exist_ok=True)
    os.chdir(own)
    seen = []

    def note(progress):
        if progress.phase == "write":
            seen.append((time.monotonic(), len(trace)))

    shardkeep.default_checkpointer()
    refusal("STORAGE", shardkeep.save, {"n": shardkeep.PerRank(1)}, "c", timeout=5, progress=note)
    return seen[-1][0] - seen[0][0], seen[-1][1] - seen[0][1]


def count_on_one_rank(folder):
    store = dist.PrefixStore("counted", dist.group.WORLD.get_group_store())
    before, operations = count_sockets(), record_store_operations()
    network = GlooNetwork(store, dist.get_rank(), dist.get_world_size(), 60)
    counts = {"sockets": count_sockets() - before, "store operations": len(operations)}
    del network
    trace = record_messages()
    counts["first save"], counts["repeated save"] = trace_saves(folder, trace)
    counts["idle"] = count_idle_messages(folder, trace)
    return counts


def count(ranks):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return on_ranks(ranks, count_on_one_rank, Path(folder))


if __name__ == "__main__":
    print("ranks, then the most of any rank: sockets, store operations, messages of a first save,")
    print("of a repeated save, and of an idle second")
    for size in map(int, sys.argv[1:]):
        rows = count(size)
        most = [max(row[name] for row in rows) for name in ("sockets", "store operations")]
        most += [max(len(row[name]) for row in rows) for name in ("first save", "repeated save")]
        idle = max(row["idle"][1] for row in rows) / max(row["idle"][0] for row in rows)
        print(size, *most, f"{idle:.1f}")
