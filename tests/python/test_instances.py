"""Dataclasses, enums, namespaces, small standard types and registered classes."""

import argparse
import dataclasses
import datetime
import enum
import fractions
import functools
import io
import random
import sys
import threading
import types
import zoneinfo

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import describe, on_ranks, refusal
from tools import entries
from torch import nn, optim

import shardkeep
from shardkeep import FlatState, PerRank

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Phase(enum.Enum):
    WARM = enum.auto()
    DECAY = (0.1, print)  # Its value is of no concern.


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    step: int
    loss: float = 0.0


@dataclasses.dataclass
class Config:
    width: int = 1
    level: Level = Level.LOW
    history: "list[Score]" = dataclasses.field(default_factory=list)
    best: Score | None = None

    def __post_init__(self):
        self.area = self.width**2

    @functools.cached_property
    def volume(self):
        return self.width**3


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.state = saved["state"]


def used_config():
    return Config(3, Level.HIGH, [Score(1, 0.5), Score(2, 0.25)], Score(2, 0.25))


STANDARD = [
    datetime.date(2024, 2, 29),
    datetime.time(1, 2, 3, 4, datetime.timezone.utc),
    datetime.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    datetime.datetime(1, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=-3), "here")),
    datetime.timedelta(-1, 2, 3),
    range(10**20, -5, -3),
    *map(np.dtype, ["f4", ">i2", "?", "U7", "M8[ms]", "c16"]),
    [Phase.DECAY, Level.HIGH, Access.READ | Access.WRITE, Access(0)],
    {Level.LOW: {Phase.WARM}},
    argparse.Namespace(z=1, a=types.SimpleNamespace(phase=Phase.WARM)),
]


def test_standard_types_come_back_with_nothing_in_their_place(path):
    stream = io.BytesIO(b"abc")
    stream.read(1)
    saved = dict(enumerate(STANDARD)) | {"all": STANDARD}
    shardkeep.save(saved | {"stream": stream}, path)
    loaded = dict.fromkeys([*saved, "stream"])
    shardkeep.load(loaded, path)
    for state in (loaded, shardkeep.read(path)):
        assert state.pop("stream").read() == b"bc"
        assert describe(state) == describe(saved)


def test_a_version_of_pytorch_is_text_unless_it_replaces_another(path):
    shardkeep.save(dict.fromkeys("ab", torch.__version__), path)
    state = {"a": "", "b": type(torch.__version__)("1.0")}
    shardkeep.load(state, path)
    assert state["a"] == str(torch.__version__)
    assert state["b"] > "2.5"


@pytest.mark.parametrize("wrap", [lambda item: item, PerRank])
def test_the_modules_stand_for_their_generators(path, wrap):
    state = {"rng": wrap({"python": random, "numpy": np.random})}
    np.random.standard_normal()  # It keeps the second of a pair.
    shardkeep.save(state, path)
    expected = random.random(), np.random.standard_normal(3).tolist()
    shardkeep.load(state, path)
    assert (random.random(), np.random.standard_normal(3).tolist()) == expected


PLACES = {
    "a dict": lambda item: {"x": item},
    "the root": lambda item: item,
    "a list": lambda item: {"x": [item]},
    "beside a tensor": lambda item: {"x": [item, torch.ones(1)]},
    "an object": lambda item: {"x": Holder(item)},
    "an object with tensors": lambda item: {"x": Holder([torch.ones(1), item])},
    "a PerRank": lambda item: {"x": PerRank(item)},
    "a FlatState": lambda item: FlatState(x=item),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_dataclass_gets_its_fields_and_what_was_derived_from_them(path, place):
    shardkeep.save(PLACES[place](used_config()), path)
    config = Config()
    assert config.volume == 1
    state = PLACES[place](config)
    report = shardkeep.load(state, path)
    assert (report.missing, report.unused) == ([], [])
    if "object" in place:  # It is handed a copy.
        config = state["x"].state[1] if "tensors" in place else state["x"].state
    assert (config, config.area, config.volume) == (used_config(), 9, 27)


def test_a_frozen_dataclass_is_replaced_and_others_who_have_it_keep_theirs(path):
    shardkeep.save({"a": Score(1), "b": Score(0), "by score": {Score(4): 1}}, path)
    blank = Score(0)
    state = {"a": blank, "b": blank, "by score": {blank: 0}}
    shardkeep.load(state, path)
    assert state == {"a": Score(1), "b": Score(0), "by score": {Score(4): 1}}
    assert state["b"] is blank
    assert "frozen" in refusal("UNSUPPORTED", shardkeep.load, blank, path)


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizer: optim.Optimizer
    args: argparse.Namespace
    best: torch.Tensor | None = None


def training():
    model = nn.Linear(3, 2)
    rank = dist.get_rank() if dist.is_initialized() else 0
    return Training(model, optim.Adam(model.parameters()), argparse.Namespace(rank=rank, lr=0))


def resume_training(path):
    torch.manual_seed(0)
    used, fresh = training(), training()
    used.model(torch.ones(3)).sum().backward()
    used.optimizer.step()
    used.best, used.args.lr, fresh.args.rank = torch.ones(2), 0.5, None
    shardkeep.save({"run": used}, path)
    shardkeep.load({"run": fresh}, path)
    assert describe(fresh.optimizer.state_dict()) == describe(used.optimizer.state_dict())
    assert torch.equal(fresh.model.weight, used.model.weight)
    assert (fresh.args, fresh.best.tolist()) == (used.args, [1, 1])


def test_a_dataclass_may_hold_a_whole_run_and_only_the_fields_that_differ_are_a_ranks_own(path):
    on_ranks(2, resume_training, path)
    assert "run.optimizer.state.run.model.weight.exp_avg" in entries(path)
    fresh = training()
    assert shardkeep.load({"run": fresh}, path, per_rank="own_or_skip").missing == ["run.args.rank"]
    assert fresh.args == argparse.Namespace(rank=0, lr=0.5)


def test_a_new_field_is_a_missing_key_or_in_a_value_gets_its_default(path):
    old = dataclasses.make_dataclass("Score", ["step"])
    shardkeep.save({"one": old(1), "many": [old(2), old(3)]}, path)
    state = {"one": Score(0, 7.0), "many": [Score(0)]}
    assert "'one.loss' is not stored" in refusal("MISMATCH", shardkeep.load, state, path)
    assert shardkeep.load(state, path, strict=False).missing == ["one.loss"]
    assert state == {"one": Score(1, 7.0), "many": [Score(2), Score(3)]}
    newer = dataclasses.make_dataclass("Score", ["step", "rate"])
    assert "'rate'" in refusal("MISMATCH", shardkeep.load, {"many": [newer(0, 0)]}, path)


def test_an_enum_goes_by_the_names_of_its_members(path):
    shardkeep.save({"mode": enum.Enum("Mode", ["A", "B"]).B}, path)
    reordered, without = enum.Enum("Mode", ["B", "C", "A"]), enum.Enum("Mode", ["A"])
    state = {"mode": reordered.A}
    shardkeep.load(state, path)
    assert state["mode"] is reordered.B
    assert "no member 'B'" in refusal("MISMATCH", shardkeep.load, {"mode": without.A}, path)


calls = []


@dataclasses.dataclass
class Trap:
    bait: object

    def __new__(cls, *arguments):
        calls.append("new")
        return super().__new__(cls)

    def __setstate__(self, state):
        calls.append("setstate")


@pytest.mark.parametrize("bait", [1, torch.ones(1)])
@pytest.mark.parametrize("wrap", [lambda item: item, lambda item: [item]])
def test_a_class_that_only_the_checkpoint_names_is_not_made(path, wrap, bait):
    shardkeep.save({"x": wrap(Trap(bait))}, path)
    calls.clear()
    message = refusal("MISMATCH", shardkeep.load, {"x": None}, path)
    assert f"{__name__}.Trap" in message
    assert "register_type" in message
    assert "Trap(" not in repr(shardkeep.read(path))
    assert calls == []


def test_another_class_with_the_same_fields_is_not_taken_for_the_saved_one(path):
    warm, decay = (dataclasses.make_dataclass(name, ["steps"]) for name in ("Warm", "Decay"))
    shardkeep.save({"a": decay(5), "b": [decay(6)]}, path)
    for state in ({"a": warm(0)}, {"b": [warm(0)]}):
        assert "Decay" in refusal("MISMATCH", shardkeep.load, state, path)
    shardkeep.register_type(decay)
    state = {"a": warm(0), "b": []}
    shardkeep.load(state, path)
    assert state == {"a": decay(5), "b": [decay(6)]}


def test_no_module_is_imported_for_a_checkpoint(tmp_path, path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    mode = enum.Enum("Mode", ["A"], module="unloaded")
    shardkeep.save({"x": mode.A, "y": [Score(1)]}, path)
    assert "unloaded.Mode" in refusal("MISMATCH", shardkeep.load, {"x": None}, path)
    stored = shardkeep.read(path)
    assert (stored["x"].name, stored["x"].arguments) == ("unloaded.Mode", ("A",))
    assert "unloaded" not in sys.modules
    shardkeep.save(stored, tmp_path / "again")
    made = shardkeep.from_opaque(shardkeep.read(tmp_path / "again"), [mode, Score])
    assert made == {"x": mode.A, "y": [Score(1)]}


@pytest.mark.parametrize("writer", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
def test_what_pytorch_has_pickled_loads_into_objects_of_its_classes(path, writer):
    times = [datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc), range(3), np.dtype(">f4")]
    args = argparse.Namespace(access=Access.READ | Access.WRITE, times=times)
    saved = {"config": used_config(), "level": Level.HIGH, "args": args}
    writer(saved, path)
    state = {"config": Config(), "level": Level.LOW, "args": argparse.Namespace()}
    shardkeep.load(state, path)
    assert (state, state["config"].area) == (saved, 9)


def test_a_pickled_array_of_objects_is_still_only_described(path):
    torch.save({"a": np.array([None]), "d": np.dtype([("x", "f4")])}, path)
    assert list(map(type, shardkeep.read(path).values())) == [shardkeep.Opaque] * 2


class Buffer:
    def __init__(self, rows):
        self.rows, self.lock = rows, threading.Lock()


shardkeep.register_type(Buffer, lambda buffer: buffer.rows, Buffer)


class Ratio(fractions.Fraction):
    pass


def test_a_registered_class_is_stored_through_its_functions(path):
    shardkeep.register_type(Ratio, str, Ratio)
    rows = torch.rand(100_000)
    saved = {"ratios": {Ratio(1, 3): [Ratio(2)]}, "one": Ratio(1, 2), "buffer": Buffer(rows)}
    shardkeep.save(saved, path)
    assert len(shardkeep.inspect(path).tensors) == 1  # It is streamed, and not held as a value.
    blanks = [Buffer(None), Buffer(torch.zeros(5)), None]
    for state in [{"ratios": {}, "one": Ratio(0), "buffer": blank} for blank in blanks]:
        shardkeep.load(state, path)
        assert torch.equal(state.pop("buffer").rows, rows)
        assert describe(state) == describe({key: saved[key] for key in state})
    assert torch.equal(shardkeep.read(path)["buffer"].rows, rows)


def test_a_hook_that_describes_objects_leaves_registered_and_standard_ones(path):
    shardkeep.save(shardkeep.to_opaque({"x": Holder([Buffer(5), STANDARD[:7]])}), path)
    buffer, standard = shardkeep.from_opaque(shardkeep.read(path), [Holder])["x"].state
    assert (buffer.rows, describe(standard)) == (5, describe(STANDARD[:7]))


def test_the_name_of_a_flat_states_item_may_be_a_path(tmp_path, path):
    shardkeep.save(FlatState({("a", 0, "w"): torch.ones(1), ("a", 1): Phase.WARM, 3: 4}), path)
    expected = {"a": [{"w": torch.ones(1)}, Phase.WARM], 3: 4}
    assert describe(shardkeep.read(path)) == describe(expected)
    shardkeep.save({"t": (torch.ones(1),), "d": {7: 8}}, tmp_path / "nested")
    state = FlatState({("t", 0): torch.zeros(1), ("d", 7): None})
    shardkeep.load(state, tmp_path / "nested")
    assert (state["t", 0], state["d", 7]) == (1, 8)
    assert "its key ('a', 1.5)" in refusal(
        "UNSUPPORTED", shardkeep.save, FlatState({("a", 1.5): 1}), path
    )


def test_a_registered_class_may_hold_a_shard(path):
    shardkeep.save({"b": Buffer(shardkeep.Shard(torch.arange(4), (4,), (0,)))}, path)
    state = {"b": Buffer(shardkeep.Shard(torch.zeros(2, dtype=torch.int64), (4,), (2,)))}
    shardkeep.load(state, path)
    assert state["b"].rows.tensor.tolist() == [2, 3]


def test_wrong_registrations_and_failing_functions_are_errors(path):
    for arguments in [(dict, str, str), (Ratio(1), str, str), (Holder,), (Score, str)]:
        refusal("INVALID_ARGUMENT", shardkeep.register_type, *arguments)
    odd = type("Odd", (), {})
    shardkeep.register_type(odd, lambda item: 0, lambda stored: 1 / stored)
    shardkeep.save({"x": odd()}, path)
    assert "'x': ZeroDivisionError" in refusal("INVALID_ARGUMENT", shardkeep.read, path)
    shardkeep.register_type(odd, lambda item: item, odd)
    assert "contains itself" in refusal("INVALID_ARGUMENT", shardkeep.save, {"x": odd()}, path)


@pytest.mark.parametrize("kind", [dict, FlatState])
def test_one_error_names_all_that_cannot_be_stored(path, kind):
    state = kind(
        sparse=torch.ones(2).to_sparse(),
        args=argparse.Namespace(fine=1, run=print),
        pair=[threading.Lock(), 1, object()],
        many=[len] * 100,
    )
    message = refusal("UNSUPPORTED", shardkeep.save, state, path)
    for words in ["104 items", "'sparse'", "'args.run'", "'pair.0'", "'pair.2'", "and 93 more"]:
        assert words in message
    assert not path.exists()
