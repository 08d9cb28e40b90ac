"""Races Shardkeep against plain transfers and PyTorch DCP, on one MinIO server."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import shutil
import tempfile
import warnings
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import proxy
import stores
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import shapes
from compare.libraries import Library, Shardkeep
from compare.plain_s3 import PlainS3
from compare.race import Contender, Row, race
from compare.scenarios import on_one_rank
from compare.state import State

ROOT = Path("s3:", stores.BUCKET)
LATENCY = 0.05


class DcpThroughFsspec(Library):
    family, name = "dcp", "DCP through fsspec"

    def save(self, state: State, path: Path) -> None:
        dcp.save(state.tensors, checkpoint_id=str(path).replace(":/", "://"))

    def load(self, state: State, path: Path) -> None:
        dcp.load(state.tensors, checkpoint_id=str(path).replace(":/", "://"))


class Bench:
    """One rank's part. Rank 0 steers the proxy, which is in the parent process."""

    def __init__(self, given: argparse.Namespace, to_proxy: Connection) -> None:
        self._given, self._to_proxy = given, to_proxy
        self._shapes = shapes.llama(given.gib)
        self._state = State(self._shapes).randomize()
        self._digest = self._state.digest()
        self._client: Any = None

    def _connect(self, latency: float | None) -> None:
        """Through the proxy, or with None straight to the server."""
        port = stores.PORTS["minio"] if latency is None else stores.PROXY_PORT
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        self._client = stores.client(port)
        self._take_log(latency or 0)

    def _take_log(self, latency: float) -> list[proxy.Request]:
        dist.barrier()
        log: list[proxy.Request] = []
        if dist.get_rank() == 0:
            self._to_proxy.send(latency)
            log = self._to_proxy.recv()
        dist.barrier()
        return log

    def _remove(self, path: Path) -> None:
        def remove() -> None:
            client = stores.client(stores.PORTS["minio"])
            found = client.list_objects_v2(Bucket=stores.BUCKET, Prefix=f"{path.name}/")
            for item in found.get("Contents", []):
                client.delete_object(Bucket=stores.BUCKET, Key=item["Key"])
            # MinIO would keep them for minutes, and then remove them during some other call.
            for trash in Path(self._given.folder).glob("*/.minio.sys/tmp/.trash/*"):
                shutil.rmtree(trash, ignore_errors=True)

        on_one_rank(remove)

    def _say(self, text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    def _check_loaded(self) -> Row:
        if self._state.digest() != self._digest:
            raise AssertionError("a load gave other bytes")
        return {}

    def _race(self, title: str, field: list[Library]) -> None:
        saves, loads = [], []
        for number, each in enumerate(field):
            state, path = self._state, ROOT / str(number)
            save, load = partial(each.save, state, path), partial(each.load, state, path)
            saves.append(Contender(each.name, save, partial(self._remove, path), dict))
            loads.append(Contender(each.name, load, state.bytes.zero_, self._check_loaded))
        for verb, contenders in [("Save", saves), ("Load", loads)]:
            rows = race(contenders, self._given.rounds)
            fastest = min(row["seconds"] for row in rows[1:] or rows)
            self._say(f"\n{verb}, {title}")
            for row in rows:
                figures = f"{row['seconds']:7.2f} s {row['seconds'] / fastest:6.2f}x"
                self._say(f"  {row['contender']:22}{figures} {row['extra_mib']:6.0f} MiB more")
                self._say(f"    rounds: {row['rounds']}")
        for number in range(len(field)):
            self._remove(ROOT / str(number))

    def _plain(self) -> list[Library]:
        return [PlainS3(self._client, 8, 8), PlainS3(self._client, 32, 4)]

    def direct(self) -> None:
        self._connect(None)
        self._race("straight to the server", [Shardkeep(), *self._plain(), DcpThroughFsspec()])

    def latency(self) -> None:
        self._connect(LATENCY)
        self._race("with 50 ms added to each request", [Shardkeep(), *self._plain()])

    def memory(self) -> None:
        self._connect(None)
        self._race("alone", [Shardkeep()])

    def requests(self) -> None:
        self._connect(0)
        ours, path = Shardkeep(), ROOT / "counted"
        ours.save(self._state, path)
        self._take_log(LATENCY)
        ours.load(self._state, path)
        log = self._take_log(0)
        flows = min((each.start for each in log if each.reply_bytes > 1 << 20), default=0)
        trips = proxy.round_trips([each for each in log if each.end <= flows])
        self._say(f"\nRound trips in a row before a load's data flows: {trips}")

        ours.load(State(self._shapes, axis=1), path)
        self._say_bytes("A load by columns", shapes.size_of(self._shapes))
        on_one_rank(lambda: shardkeep.read(path, include=["exp_avg.norm"]))
        self._say_bytes("One key of 4 KiB", 4096)
        self._remove(path)

        small = State(shapes.small(self._given.small_tensors))
        for verb, work in [("save", ours.save), ("load", ours.load)]:
            self._take_log(0)
            work(small, path)
            self._say(f"To {verb} {len(small.tensors)} tensors: {len(self._take_log(0))} requests")
        self._remove(path)

    def _say_bytes(self, title: str, needed: int) -> None:
        log = self._take_log(0)
        fetched = sum(each.reply_bytes for each in log)
        self._say(f"{title}: {len(log)} requests for {fetched} bytes, {fetched / needed:.3f}x")


SCENARIOS = ["direct", "latency", "requests", "memory"]


def run(rank: int, given: argparse.Namespace, to_proxy: Connection, store: Path) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=given.ranks)
    bench = Bench(given, to_proxy)
    import s3fs  # noqa: F401  # So that it does not count as DCP's memory.

    gc.freeze()
    for name in given.scenarios:
        getattr(bench, name)()
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench-s3", description=__doc__)
    add = parser.add_argument
    add("--folder", default="/dev/shm", help="where the server keeps its objects (/dev/shm)")
    add("--gib", type=float, default=2, help="the size of the state (2)")
    add("--small-tensors", type=int, default=20000, metavar="N", help="of 4 KiB each (20000)")
    add("--ranks", type=int, default=2, help="processes on this host (2)")
    add("--rounds", type=int, default=3, help="after one to warm up (3)")
    add("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS[:-1], help="all but memory")
    given = parser.parse_args()
    from_ranks, to_proxy = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder, stores.running("minio", folder):
        given.folder = folder
        arguments = (given, to_proxy, Path(folder, "store"))
        ranks = torch.multiprocessing.start_processes(
            run, arguments, given.ranks, join=False, start_method="fork"
        )
        with proxy.Proxy(stores.PROXY_PORT, stores.PORTS["minio"]) as between:
            while not ranks.join(0):
                if from_ranks.poll(0.1):
                    between.latency = from_ranks.recv()
                    from_ranks.send(between.take_log())


if __name__ == "__main__":
    main()
