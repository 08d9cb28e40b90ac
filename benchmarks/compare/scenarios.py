"""What is raced. Every rank runs all of it."""

from __future__ import annotations

import ctypes
import enum
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.distributed as dist

import shardkeep
from compare import shapes
from compare.libraries import (
    Dcp,
    Library,
    Memcpy,
    Plain,
    Safetensors,
    Shardkeep,
    ShardkeepDcp,
    TorchCheckpointing,
    Wait,
)
from compare.race import Contender, Row, race, touch_memory
from compare.state import State


@dataclass(frozen=True)
class Setup:
    disk: Path
    tmpfs: Path
    gib: float
    mlperf: str | None
    small_tensors: int
    rounds: int
    families: list[str]
    megatron_flags: str
    states: list[str]

    def state(self) -> shapes.Shapes:
        return shapes.mlperf(self.mlperf, self.gib) if self.mlperf else shapes.llama(self.gib)

    def each_state(self) -> Iterator[tuple[str, shapes.Shapes]]:
        """Each with the ending of its titles."""
        if "model" in self.states:
            yield "", self.state()
        if "large" in self.states and not self.mlperf:
            yield ", 48 large tensors", shapes.large(self.gib)


class Cache(enum.Enum):
    """What the page cache has when a load begins."""

    WARM = enum.auto()
    COLD = enum.auto()
    AGAIN = enum.auto()  # What a cold load by the same library has left there.


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def on_one_rank(work: Callable[[], object]) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def clear(folder: Path) -> None:
    def remove() -> None:
        for path in folder.iterdir():
            shutil.rmtree(path)
        descriptor = os.open(folder, os.O_RDONLY)
        ctypes.CDLL(None).syncfs(descriptor)  # Or the next contender would pay for the removal.
        os.close(descriptor)

    on_one_rank(remove)


def evict(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def libraries(setup: Setup, folder: Path, saving: bool, compressing: bool = False) -> list[Library]:
    """New ones, so that none has a pool or a plan yet."""
    made: list[Library] = [Plain(direct=False), Shardkeep(), Dcp(), Safetensors()]
    if folder == setup.disk and Plain.can_go_direct(folder):
        made.insert(1, Plain(direct=True))
    made += [Shardkeep(compress=True)] * compressing + [Dcp(tuned=True)] * saving
    if "torch_checkpointing" in setup.families:
        made.append(TorchCheckpointing())
    if "orbax" in setup.families:
        from compare.jax_library import Orbax

        made += [Orbax(compress=False)] + ([Orbax(compress=True)] if compressing else [])
    return [library for library in made if library.family in setup.families]


def labelled(scenario: str, state: State, rows: list[Row]) -> list[Row]:
    size = sum(tensor.numel() * tensor.element_size() for tensor in state.tensors.values())
    facts = {"scenario": scenario, "bytes": size, "tensors": len(state.tensors)}
    return [facts | row for row in rows]


def saves(title: str, state: State, folder: Path, field: list[Library], rounds: int) -> list[Row]:
    def before() -> None:
        clear(folder)
        touch_memory(min(len(state.memory) * 3 // 2, 2 << 30))

    def stored() -> Row:
        dist.barrier()
        return {"stored_bytes": sum(path.stat().st_size for path in files_in(folder))}

    contenders = [
        Contender(each.name, partial(each.save, state, folder / "save"), before, stored)
        for each in field
    ]
    return labelled(title, state, race(contenders, rounds))


def loads(
    title: str,
    source: State,
    target: State,
    folder: Path,
    field: list[Library],
    rounds: int,
    cache: Cache = Cache.WARM,
) -> list[Row]:
    def before(path: Path, work: Callable[[], None]) -> None:
        on_one_rank(partial(warm if cache is Cache.WARM else evict, path))
        if cache is Cache.AGAIN:
            work()
        target.bytes.zero_()
        touch_memory(min(len(target.memory) * 3 // 2, 2 << 30))

    def check(library: Library) -> Row:
        if library.loads_in_place and target.digest() != digest:
            raise RuntimeError(f"{library.name} loaded something other than it saved")
        return {}

    clear(folder)
    digest = source.digest()
    contenders = []
    for number, library in enumerate(field):
        path = folder / f"load-{number}"
        # Plain I/O cannot reshard, so it reads a file that is cut the right way already.
        library.save(source, path)
        work = partial(library.load, target, path)
        contenders.append(
            Contender(library.name, work, partial(before, path, work), partial(check, library))
        )
    return labelled(title, source, race(contenders, rounds))


def stalls(title: str, state: State, folder: Path, field: list[Library], rounds: int) -> list[Row]:
    waits: list[Wait] = []

    def start(library: Library) -> None:
        waits.append(library.save_async(state, folder / "save"))

    def before() -> None:
        clear(folder)
        touch_memory(len(state.memory) * 3 // 2)

    def finish() -> Row:
        waits.pop()()
        return {}

    contenders = [Contender(each.name, partial(start, each), before, finish) for each in field]
    return labelled(title, state, race(contenders, rounds))


def save(setup: Setup) -> Iterator[list[Row]]:
    for ending, tensors in setup.each_state():
        state = State(tensors).randomize()
        for title, folder in [("Save to disk", setup.disk), ("Save to tmpfs", setup.tmpfs)]:
            field = libraries(
                setup, folder, saving=True, compressing=title + ending == "Save to disk"
            )
            yield saves(title + ending, state, folder, field, setup.rounds)
            clear(folder)


def compress(setup: Setup) -> Iterator[list[Row]]:
    state = State(shapes.llama(setup.gib, shapes.WEIGHTS)).randomize()
    field = libraries(setup, setup.disk, saving=True, compressing=True)
    field = [each for each in field if each.family in ("plain", "shardkeep") or each.name == "DCP"]
    yield saves("Save to disk, BF16 alone", state, setup.disk, field, setup.rounds)


def load(setup: Setup) -> Iterator[list[Row]]:
    for ending, tensors in setup.each_state():
        source, target = State(tensors).randomize(), State(tensors)
        for title, folder, cache in [
            ("Warm load", setup.disk, Cache.WARM),
            ("Load from tmpfs", setup.tmpfs, Cache.WARM),
            ("Cold load", setup.disk, Cache.COLD),
            ("The same load again", setup.disk, Cache.AGAIN),
        ]:
            field = libraries(
                setup, folder, saving=False, compressing=title + ending == "Cold load"
            )
            if folder == setup.tmpfs:  # Each one's checkpoint stays in memory.
                field = [each for each in field if each.family in ("plain", "shardkeep", "dcp")]
            yield loads(title + ending, source, target, folder, field, setup.rounds, cache)
            clear(folder)


def reshard(setup: Setup) -> Iterator[list[Row]]:
    for ending, tensors in setup.each_state():
        source, target = State(tensors).randomize(), State(tensors, axis=1)
        for title, cache in [("Warm", Cache.WARM), ("Cold", Cache.COLD)]:
            field = libraries(setup, setup.disk, saving=False)
            field = [each for each in field if each.reshards]
            title = f"{title} load, axis 0 to 1{ending}"
            yield loads(title, source, target, setup.disk, field, setup.rounds, cache)


def replicas(setup: Setup) -> Iterator[list[Row]]:
    """Every rank loads all of the state. The default should be the faster of the two ways."""
    for ending, tensors in setup.each_state():
        source, target = State(tensors).randomize(), State(tensors, axis=None)
        for title, cache in [("Warm", Cache.WARM), ("Cold", Cache.COLD)]:
            field: list[Library] = [
                Shardkeep(replicas=x) for x in ("auto", "read_each", "read_once")
            ]
            title = f"{title} load of replicas{ending}"
            yield loads(title, source, target, setup.disk, field, setup.rounds, cache)


def stall(setup: Setup) -> Iterator[list[Row]]:
    """Orbax is left out: JAX arrays never change, so on the host it has nothing to capture."""
    state = State(setup.state()).randomize()
    field = [Memcpy(len(state.memory)), Shardkeep(), Dcp(), Dcp(tuned=True)]
    field = [each for each in field if each.family in setup.families]
    yield stalls("Stall of a background save", state, setup.disk, field, setup.rounds)


def switch(setup: Setup) -> Iterator[list[Row]]:
    """A program that calls DCP, before and after it switches, beside a direct call."""
    state = State(setup.state()).randomize()

    def field(*more: Library) -> list[Library]:
        made = [Shardkeep(), ShardkeepDcp(), Dcp(), *more]
        return [each for each in made if each.family in setup.families]

    disk, rounds = setup.disk, setup.rounds
    yield stalls("Stall through DCP's interface", state, disk, field(Dcp(tuned=True)), rounds)
    yield saves("Save through DCP's interface", state, disk, field(), rounds)
    yield loads("Warm load through DCP's interface", state, state, disk, field(), rounds)
    shardkeep.default_checkpointer().release()


def small(setup: Setup) -> Iterator[list[Row]]:
    """Some contenders take most of a minute a call, so there are few rounds."""
    tensors, rounds = shapes.small(setup.small_tensors), min(setup.rounds, 3)
    source, target = State(tensors).randomize(), State(tensors)

    def field(saving: bool) -> list[Library]:
        names = ("Shardkeep", "DCP", "DCP, tuned", "safetensors")
        return [each for each in libraries(setup, setup.disk, saving) if each.name in names]

    yield saves("Save of small tensors", source, setup.disk, field(True), rounds)
    yield loads("Warm load of small tensors", source, target, setup.disk, field(False), rounds)
    field_of_stall = [Memcpy(len(source.memory)), Shardkeep()]
    yield stalls("Stall with small tensors", source, setup.disk, field_of_stall, setup.rounds)


def growth(setup: Setup) -> Iterator[list[Row]]:
    """Shardkeep alone, on states that differ tenfold in size, and then in number of tensors."""
    states = {f"{gib:g} GiB": shapes.llama(gib) for gib in (setup.gib / 2, setup.gib * 5)}
    counts = (setup.small_tensors, setup.small_tensors * 10)
    states |= {f"{count:,} tensors": shapes.small(count) for count in counts}
    for name, tensors in states.items():
        state, rounds = State(tensors).randomize(), min(setup.rounds, 3)
        yield saves(f"Save, {name}", state, setup.disk, [Shardkeep()], rounds)
        yield loads(
            f"Cold load, {name}", state, state, setup.disk, [Shardkeep()], rounds, Cache.COLD
        )


ALL = {
    each.__name__: each
    for each in (save, compress, load, reshard, replicas, stall, switch, small, growth)
}
