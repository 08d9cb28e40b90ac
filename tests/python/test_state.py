"""Nested state in one process."""

import collections
import gc
import os
import pathlib
import pickle
import random
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from ranks import describe, refusal
from tools import DATA, convert, entries

import shardkeep

VALUES = {
    25: "an integer key",
    "25": "a text key",
    "a.b": 1,
    "a": {"b": 2},
    "tuples": ((), (1, (2.5, None)), [(True,)]),
    "empty": [{}, [], "", b""],
    "nothing": {},
    "integers": [2**128 - 1, -(2**127), 2**63, -(2**63), 2**63 - 1, 0],
    "floats": [float("inf"), -0.0, float("nan"), 1.0],
    "odd keys": {(1, 2): 3, 1.5: 4, None: 5, False: 6, 2**70: 7, frozenset([1]): 8},
    "text": ["é\0😀", "caf\udce9"],
    "counter": collections.Counter([3, 3, 5]),
    "ordered": collections.OrderedDict(z=1, a=2),
    "others": [{1, "a"}, 1 + 2j, bytearray(b"x"), collections.deque([1], 5), pathlib.Path("a/b")],
    "scalars": [np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True)],
    "torch": [torch.bfloat16, torch.device("cuda", 1)],
    "like a tag": (b"\0python:set", 1),
    "many": {f"word {i}": i for i in reversed(range(1000))},
}


def test_values_keep_their_types_through_a_save_a_load_and_another_save(tmp_path):
    state = VALUES | {"in a list": [torch.ones(2), {"x": (np.arange(3), 7)}]}
    shardkeep.save(state, tmp_path / "first")
    loaded = dict.fromkeys(state)
    report = shardkeep.load(loaded, tmp_path / "first")
    assert (report.missing, report.unused) == ([], [])
    shardkeep.save(loaded, tmp_path / "second")
    assert describe(loaded) == describe(shardkeep.read(tmp_path / "second")) == describe(state)


def test_plain_dicts_keep_their_order(path):
    labels = {"zebra": 0, "ant": {3: 0, 1: 0}, "moth": 2}
    shardkeep.save({"labels": labels}, path)
    for placeholder in [None, {}, {"moth": 0}]:
        state = {"labels": placeholder}
        shardkeep.load(state, path)
        assert repr(state["labels"]) == repr(labels)


def random_state(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 4) if depth else 4
    if kind < 2:
        return rng.choice([None, 1, 2**80, 0.5, "text", b"bytes", True])
    if kind < 4:
        tensor = torch.tensor(rng.choice([rng.random(), [], [[rng.random(), 2.0]] * 3]))
        return tensor if kind == 2 else tensor.numpy()
    parts = [random_state(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return dict(zip(rng.sample(["a", "b", "a.b", "0", 0, -1, ""], 3), parts, strict=False))
    return parts if kind == 5 else tuple(parts)


def blank(item):
    if isinstance(item, dict):
        return {key: blank(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(map(blank, item))
    if isinstance(item, np.ndarray):
        return np.zeros_like(item)
    return torch.zeros_like(item) if isinstance(item, torch.Tensor) else 0


def test_random_nestings_are_read_and_loaded_exactly(path):
    for seed in range(150):
        state = random_state(random.Random(seed))
        shardkeep.save(state, path, overwrite=True)
        loaded = blank(state)
        assert shardkeep.load(loaded, path).unused == []
        assert describe(loaded) == describe(shardkeep.read(path)) == describe(state), seed


def test_lists_and_dicts_that_grew_or_shrank_are_restored_in_place(path):
    saved = {
        "losses": [3.0, 2.0, 1.0],
        "recent": [1],
        "samples": [torch.ones(2), torch.full([3], 2.0)],
        "seen": {"a": 1, "b": 2},
        "best": torch.tensor(0.5),
    }
    shardkeep.save(saved, path)
    first = torch.zeros(2)
    state = {"losses": [9.0], "recent": [7, 8], "samples": [first], "seen": {"a": 0}, "best": 1e9}
    containers = list(state.values())[:4]
    shardkeep.load(state, path)
    assert describe(state) == describe(saved)
    assert all(a is b for a, b in zip(containers, state.values(), strict=False))
    assert state["samples"][0] is first


@pytest.mark.parametrize("shared", [[], {}, {"x": 0}, set(), torch.zeros(1)])
def test_one_placeholder_at_two_keys_gets_each_its_own(path, shared):
    def filled(n):
        makers = {list: [n], dict: {"x": n}, set: {n}, torch.Tensor: torch.tensor([n * 1.0])}
        return makers[type(shared)]

    own = shardkeep.PerRank([filled(1), filled(2)])
    plain = {} if isinstance(shared, torch.Tensor) else {"a": filled(3), "b": filled(4)}
    shardkeep.save(plain | {"own": own}, path)
    state = dict.fromkeys(plain, shared) | {"own": shardkeep.PerRank([shared, shared])}
    shardkeep.load(state, path)
    assert describe(state.pop("own").value) == describe(own.value)
    assert describe(state) == describe(plain)


def test_a_named_tuple_and_a_default_dict_keep_the_type_that_they_are_loaded_into(path):
    Pair = collections.namedtuple("Pair", "count weights")
    shardkeep.save({"p": Pair(3, torch.ones(1)), "d": collections.defaultdict(int, a=1)}, path)
    state = {"p": Pair(0, torch.zeros(1)), "d": collections.defaultdict(int)}
    shardkeep.load(state, path)
    assert (state["p"].count, state["p"].weights.item()) == (3, 1)
    assert (state["d"]["a"], state["d"]["new"]) == (1, 0)


def test_a_key_that_is_not_stored_is_an_error_before_anything_changes_or_is_reported(path):
    shardkeep.save({"w": torch.ones(2), "meta": {"step": 5}, "big": {"x": torch.ones(9)}}, path)
    state = {"w": torch.zeros(2), "meta": {"step": 0, "epoch": 7}, "v": torch.zeros(1)}
    message = refusal("MISMATCH", shardkeep.load, state, path)
    assert "'meta.epoch' is not stored" in message
    assert "'v' is not stored" in message
    assert (state["w"].sum(), state["meta"]["step"]) == (0, 0)
    report = shardkeep.load(state, path, strict=False)
    assert (report.missing, report.unused) == (["meta.epoch", "v"], ["big.x"])
    assert (state["w"].sum(), state["meta"]) == (2, {"step": 5, "epoch": 7})


def test_asking_for_a_value_does_not_bring_the_tensors_beside_it(path):
    shardkeep.save({"trainer": {"step": 5, "weights": torch.ones(1 << 20)}}, path)
    state = {"trainer": {"step": 0}}
    assert "'trainer.weights' is stored, but no" in refusal("MISMATCH", shardkeep.load, state, path)
    report = shardkeep.load(state, path, strict=False)
    assert (state, report.unused) == ({"trainer": {"step": 5}}, ["trainer.weights"])
    assert report.bytes < 1000


def torch_dtypes():
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    names += " float8_e8m0fnu float4_e2m1fn_x2"
    return [getattr(torch, name) for name in names.split() if hasattr(torch, name)]


def test_every_dtype_is_exact_and_is_what_safetensors_calls_it(tmp_path, path):
    raw = torch.arange(256, dtype=torch.uint8).view(4, 64)
    state = {str(t): (raw % 2 if t is torch.bool else raw.clone()).view(t) for t in torch_dtypes()}
    shardkeep.save(state, path)
    loaded = {name: torch.zeros_like(raw).view(tensor.dtype) for name, tensor in state.items()}
    shardkeep.load(loaded, path)
    assert describe(loaded) == describe(shardkeep.read(path)) == describe(state)
    safetensors.torch.save_file(state, tmp_path / "reference.safetensors")
    assert describe(shardkeep.read(tmp_path / "reference.safetensors")) == describe(state)


def test_views_store_only_their_elements_and_a_load_leaves_their_neighbours(path):
    def views(tensor, array):
        return {"t": tensor.T[::2, 1:], "a": array[::-1, ::3], "p": torch.nn.Parameter(tensor[0])}

    state = views(torch.rand(6, 8), np.random.default_rng(0).random((5, 7)))
    extra = {"wide": torch.ones(1).expand(3, 4), "conj": torch.tensor([1j]).conj()}
    extra["field"] = np.ones(3, [("a", "u1"), ("b", "f4")])["b"]
    shardkeep.save(state | extra, path)
    tensor, array = torch.zeros(6, 8), np.zeros((5, 7))
    loaded = views(tensor, array)
    shardkeep.load(loaded, path)
    assert describe(loaded) == describe(state)
    assert (tensor[1:, 1::2].sum(), array[:, 1::3].sum()) == (0, 0)
    assert describe({key: shardkeep.read(path)[key] for key in extra}) == describe(extra)


def test_floats_are_cast_unless_that_is_turned_off(path):
    weights = torch.randn(1000)
    shardkeep.save({"w": weights}, path)
    state = {"w": torch.zeros(1000, dtype=torch.bfloat16)}
    assert "casts" in refusal("MISMATCH", shardkeep.load, state, path, cast=False)
    assert shardkeep.load(state, path).cast == ["w"]
    assert torch.equal(state["w"], weights.bfloat16())


def test_a_padded_shard_loads_from_a_shorter_tensor(path):
    shardkeep.save({"e": torch.ones(13, 2)}, path)
    rows = torch.full((8, 2), 7.0)
    report = shardkeep.load({"e": shardkeep.Shard(rows, (16, 2), (8, 0), padded=True)}, path)
    assert (report.padded, rows[:, 0].tolist()) == (["e"], [1] * 5 + [0] * 3)


def test_a_load_is_noticed_by_a_graph_that_was_made_before_it(path):
    weights = torch.ones(3, requires_grad=True)
    shardkeep.save({"w": weights}, path)
    loss = (weights * weights).sum()
    shardkeep.load({"w": weights}, path)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


class Settings:
    rate = 0.1


def containing_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Settings, "test_state.Settings cannot be stored"),
        (lambda: print, "nothing is pickled"),
        (lambda: type("Colour", (int,), {})(1), "Colour cannot be stored"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        (lambda: torch.nn.UninitializedParameter(), "lazy module"),
        (lambda: np.array([None]), "dtype object"),
        (lambda: np.ones(2, ">f4"), "byte order"),
        (lambda: np.ma.masked_equal([1, 2], 1), "masked"),
        (lambda: {1.5: torch.ones(1)}, "its key 1.5"),
        (lambda: shardkeep.PerRank(shardkeep.PerRank(1)), "another PerRank"),
        (lambda: shardkeep.Shard([1], (1,), (0,)), "not a list"),
    ],
)
def test_what_cannot_be_stored_is_named_before_anything_is_written(path, make, words):
    message = refusal("UNSUPPORTED", shardkeep.save, {"a": [0, {"b": make()}]}, path)
    assert "'a.1.b'" in message
    assert words in message
    assert not path.exists()


def test_a_pool_of_no_bytes_is_the_default_one(path):
    shardkeep.save({"w": torch.ones(1)}, path, staging_bytes=0)
    assert shardkeep.read(path)["w"] == 1


def test_wrong_calls_say_what_is_wrong(path):
    assert "contains itself" in refusal(
        "INVALID_ARGUMENT", shardkeep.save, {"a": containing_itself()}, path
    )
    assert "in a dict" in refusal("INVALID_ARGUMENT", shardkeep.save, torch.ones(1), path)
    assert "4 MiB" in refusal("INVALID_ARGUMENT", shardkeep.save, {}, path, staging_bytes=1)
    assert "positive" in refusal("INVALID_ARGUMENT", shardkeep.save, {}, path, timeout=0)
    assert "does not exist" in refusal("NOT_FOUND", shardkeep.read, path)
    shardkeep.save({"w": torch.ones(8, 2)}, path)
    assert str(path) in refusal("ALREADY_EXISTS", shardkeep.save, {}, path)
    assert "'own_or_skip'" in refusal("INVALID_ARGUMENT", shardkeep.load, {}, path, per_rank="some")
    assert "[8, 2]" in refusal("MISMATCH", shardkeep.load, {"w": torch.ones(4, 4)}, path)
    frozen = np.broadcast_to(np.float32(0), (8, 2))
    assert "read-only" in refusal("INVALID_ARGUMENT", shardkeep.load, {"w": frozen}, path)
    assert "tuple" in refusal("UNSUPPORTED", shardkeep.load, (torch.ones(1), 5), path)


def test_an_error_crosses_to_another_process():
    error = pickle.loads(pickle.dumps(shardkeep.Error(shardkeep.ErrorCode.CORRUPT, "a file")))
    assert (error.code, str(error)) == (shardkeep.ErrorCode.CORRUPT, "a file")


def test_generators_carry_on_where_they_were(path):
    def make(seed):
        rngs = [torch.Generator().manual_seed(seed), random.Random(seed)]
        return [*rngs, np.random.default_rng(seed), np.random.RandomState(seed)]

    def draw(rngs):
        return [torch.rand(1, generator=rngs[0]).item(), *(rng.random() for rng in rngs[1:])]

    own, common = make(1), make(2)
    shardkeep.save({"own": shardkeep.PerRank(own), "common": common}, path)
    loaded = make(3), make(4)
    shardkeep.load({"own": shardkeep.PerRank(loaded[0]), "common": loaded[1]}, path)
    assert (draw(loaded[0]), draw(loaded[1])) == (draw(own), draw(common))


def test_read_opens_a_hugging_face_folder_and_the_tools_open_what_python_saves(tmp_path, path):
    expected = {}
    for file in (DATA / "hf-llama-tiny").glob("*.safetensors"):
        expected |= safetensors.torch.load_file(file)
    assert describe(shardkeep.read(DATA / "hf-llama-tiny")) == describe(expected)
    shardkeep.save({"model": expected, "step": 3}, path)
    assert entries(path).keys() == {"step", *(f"model.{name}" for name in expected)}
    convert(path, tmp_path / "out.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert describe(exported) == describe({f"model.{name}": t for name, t in expected.items()})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_that_is_forked_during_a_load_collects_garbage(path):
    class Loader:
        def state_dict(self):
            return {"position": 1}

        def load_state_dict(self, state):
            if (worker := os.fork()) == 0:
                os._exit(int(gc.isenabled()))
            self.worker_collects = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == 1

    state = {"loader": Loader()}
    shardkeep.save(state, path)
    shardkeep.load(state, path)
    assert state["loader"].worker_collects


@pytest.mark.parametrize("collecting", [True, False])
def test_a_load_leaves_the_collector_as_it_was_and_keeps_no_tensor_alive(path, collecting):
    shardkeep.save({"w": torch.ones(3)}, path)
    gc.enable() if collecting else gc.disable()
    try:
        state = {"w": torch.zeros(3)}
        shardkeep.load(state, path)
        assert gc.isenabled() == collecting
        tensor = weakref.ref(state.pop("w"))
        assert tensor() is None
        with pytest.raises(shardkeep.Error):
            shardkeep.load({"w": torch.zeros(4)}, path)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
