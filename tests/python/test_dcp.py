"""shardkeep.dcp in one process, judged by what PyTorch's own functions do."""

import argparse
import concurrent.futures
import dataclasses
import inspect
import pickle
import resource

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import describe, refusal
from torch.distributed.checkpoint import _extension, _version, format_utils, staging
from torch.distributed.checkpoint import state_dict_loader as loader
from torch.distributed.checkpoint import state_dict_saver as saver
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.testing._internal.two_tensor import TwoTensor

import shardkeep
import shardkeep.dcp as ours

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
either_writer = pytest.mark.parametrize("save", [dcp.save, ours.save], ids=["dcp", "ours"])


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    ours.uninstall()


def is_ours(path):
    return shardkeep.commit_time(path) is not None


def mixed(n):
    return {
        "model": {"fc.weight": torch.full([3, 2], n / 2), "empty": torch.zeros(0, 4)},
        "groups": [{"lr": n / 10, "betas": (0.5, n), "params": ["w"] * n}, {"lr": torch.tensor(n)}],
        "by_number": {7: torch.full([2], n).bfloat16(), "8": {"deep": [[n], None]}},
        "pair": (torch.full([n], n), str(n)),
        "array": np.arange(n),
        "anything": None if n == 1 else {n},
        "step": n,
    }


class Log:
    """It hands out its own list, and empties that before it takes the loaded one."""

    def __init__(self, *lines):
        self.lines = list(lines)

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines.clear()
        self.lines.extend(state["lines"])


def test_the_signatures_are_those_of_dcp():
    for name in ["save", "async_save", "load"]:
        theirs, own = (inspect.signature(getattr(each, name)).parameters for each in (dcp, ours))
        assert [(p.name, p.kind, p.default) for p in own.values()] == [
            (p.name, p.kind, p.default) for p in theirs.values()
        ]


@either_writer
def test_a_load_gives_what_dcps_own_does(save, tmp_path):
    dcp.save(mixed(3), checkpoint_id=tmp_path / "stock")
    wanted = mixed(1)
    dcp.load(wanted, checkpoint_id=tmp_path / "stock")
    save(mixed(3) | {"log": Log("a", "b")}, checkpoint_id=tmp_path / "other")
    found, log = mixed(1), Log("old")
    weight, state = found["model"]["fc.weight"], found | {"log": log}
    assert ours.load(state, checkpoint_id=tmp_path / "other") is None
    assert state.pop("log") is log
    assert log.lines == ["a", "b"]
    assert describe(state) == describe(wanted) == describe(mixed(3))
    assert state["model"]["fc.weight"] is weight


def test_the_keys_and_the_metadata_are_those_of_dcp(tmp_path):
    state = mixed(3)
    del state["array"]
    theirs = dcp.save(state, checkpoint_id=tmp_path / "stock")
    own = pickle.loads(pickle.dumps(ours.save(state, checkpoint_id=tmp_path / "ours")))
    assert isinstance(own, dcp.Metadata)
    assert own.planner_data == theirs.planner_data
    for name, item in theirs.state_dict_metadata.items():
        if isinstance(item, dcp.TensorStorageMetadata):
            item.properties.strides = None
        assert own.state_dict_metadata[name] == item
    assert describe(shardkeep.read(tmp_path / "ours")) == describe(
        shardkeep.read(tmp_path / "stock")
    )


@either_writer
def test_items_match_by_their_dotted_names_and_others_are_left_out(save, path):
    save({"a": {"b.c": torch.ones(2), "unused": 1, "list": [torch.ones(1)]}}, checkpoint_id=path)
    state = {"a.b": {"c": torch.zeros(2).half()}, "a.list.0": torch.empty(1, device="meta")}
    ours.load(state, storage_reader=dcp.FileSystemReader(path))
    wanted = {"a.b": {"c": torch.ones(2).half()}, "a.list.0": torch.ones(1)}
    assert describe(state) == describe(wanted)


@either_writer
def test_a_missing_key_fails_before_any_change_unless_the_load_is_partial(save, path):
    save({"m": {"weight": torch.ones(2), "step": 4}}, checkpoint_id=path)
    state = {"m": {"weight": torch.zeros(2), "weights": torch.zeros(2), "step": 0}, "new": 5}
    with pytest.raises(dcp.CheckpointException, match="Missing key in checkpoint") as raised:
        ours.load(state, checkpoint_id=path)
    assert "m.weights (and 1 more). The nearest stored key is 'm.weight'" in str(raised.value)
    assert not state["m"]["weight"].any()
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    ours.load(state, checkpoint_id=path, planner=partial)
    wanted = {"m": {"weight": torch.ones(2), "weights": torch.zeros(2), "step": 4}, "new": 5}
    assert describe(state) == describe(wanted)
    ours.load({"nothing": torch.zeros(1)}, checkpoint_id=path, planner=partial)
    assert "Size mismatch" in refusal(
        "MISMATCH",
        ours.load,
        {"m": {"weight": torch.zeros(3)}},
        checkpoint_id=path,
        planner=partial,
    )


def test_dicts_that_were_stored_whole_load(tmp_path, monkeypatch):
    def state(n):
        return {"w": torch.full([2], n), "log": Log(n), "run": {"sizes": {n: [n]}}}

    shardkeep.save(state(1) | {"run": {"sizes": dict.fromkeys(range(300))}}, tmp_path / "native")
    with monkeypatch.context() as patch:
        patch.setattr(_version, "_derived_version", "2_3")
        dcp.save(state(1), checkpoint_id=tmp_path / "2.3")
    for name, sizes in [("native", dict.fromkeys(range(300))), ("2.3", {1: [1]})]:
        found = state(2)
        ours.load(found, checkpoint_id=tmp_path / name)
        assert (found["w"].tolist(), found["log"].lines) == ([1, 1], [1])
        assert found["run"] == {"sizes": sizes}


@either_writer
def test_a_planner_that_does_not_flatten_keeps_each_item_whole(save, path):
    saved = {"w": torch.ones(2), "d": {"v": torch.ones(3), "n": 2}}
    save(saved, checkpoint_id=path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    state = {"w": torch.zeros(2), "d": {"other": 0}}
    ours.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    assert describe(state) == describe(saved)


def test_a_tensor_subclass_loads_in_whole_and_in_partial_loads(path):
    def pair(n):
        return TwoTensor(torch.full([2], n), torch.full([2], 2 * n))

    ours.save({"m": {"pair": pair(1), "n": 1}}, checkpoint_id=path)
    for others in [{"n": 0}, {}]:
        target = pair(0)
        ours.load({"m": {"pair": target} | others}, checkpoint_id=path)
        assert (target.a.tolist(), target.b.tolist()) == ([1, 1], [2, 2])


class Counter:
    def __init__(self, count):
        self.count = count


@dataclasses.dataclass
class Config:
    lr: float


@either_writer
def test_dataclasses_and_namespaces_come_back(save, path):
    saved = {"config": Config(2.0), "run": {"args": argparse.Namespace(n=2)}}
    save(saved, checkpoint_id=path)
    state = {"config": Config(1.0), "run": {"args": argparse.Namespace(n=1)}}
    ours.load(state, checkpoint_id=path)
    assert state == saved


def test_other_objects_are_never_pickled_and_made_only_if_allowed(path):
    state = {"run": {"counter": Counter(3)}}
    assert "'run.counter'" in refusal("UNSUPPORTED", ours.save, state, checkpoint_id=path)
    dcp.save(state, checkpoint_id=path)
    state["run"]["counter"] = None
    said = refusal("UNSUPPORTED", ours.load, state, checkpoint_id=path)
    assert "'run.counter' has a pickled test_dcp.Counter" in said
    with torch.serialization.safe_globals([Counter]):
        ours.load(state, checkpoint_id=path)
    assert state["run"]["counter"].count == 3


def test_an_error_is_both_dcps_and_ours(path):
    with pytest.raises(dcp.CheckpointException) as raised:
        ours.load({"w": torch.zeros(1)}, checkpoint_id=path)
    for error in [raised.value, pickle.loads(pickle.dumps(raised.value))]:
        assert isinstance(error, shardkeep.Error)
        assert error.code.name == "NOT_FOUND"
        assert str(path) in str(error.failures[0][0])
    assert "checkpoint_id" in refusal("INVALID_ARGUMENT", ours.save, {"n": 1})
    twice = {"a": {"b": 1}, "a.b": 2}
    assert "'a.b'" in refusal("INVALID_ARGUMENT", ours.save, twice, checkpoint_id=path)


def test_what_cannot_be_honoured_is_refused_by_name(path):
    def subclass(base, *arguments):
        return type("Custom", (base,), {"__module__": __name__})(*arguments)

    class Cipher(_extension.ZStandard):
        pass

    saves = {
        "planner test_dcp.Custom": {"planner": subclass(dcp.DefaultSavePlanner)},
        "storage_writer test_dcp.Custom": {"storage_writer": subclass(dcp.FileSystemWriter, path)},
        "HuggingFaceStorageWriter": {"storage_writer": dcp.HuggingFaceStorageWriter(str(path))},
        "Cipher": {"storage_writer": dcp.FileSystemWriter(path, _extensions=[Cipher()])},
        "SAFETENSORS": {
            "storage_writer": dcp.FileSystemWriter(
                path, serialization_format=SerializationFormat.SAFETENSORS
            )
        },
        "use_collectives": {"use_collectives": False},
        "'memory'": {"checkpoint_id": "memory://run"},
    }
    loads = {
        "planner test_dcp.Custom": {"planner": subclass(dcp.DefaultLoadPlanner)},
        "storage_reader test_dcp.Custom": {"storage_reader": subclass(dcp.FileSystemReader, path)},
        "'memory'": {"checkpoint_id": None, "storage_reader": dcp.FsspecReader("memory://run")},
    }
    stagers = {
        "async_stager test_dcp.Custom": {"async_stager": subclass(staging.BlockingAsyncStager)}
    }
    for call, cases in [(ours.save, saves), (ours.async_save, saves | stagers), (ours.load, loads)]:
        for name, options in cases.items():
            assert name in refusal(
                "UNSUPPORTED", call, {"n": 1}, **{"checkpoint_id": path} | options
            )
    assert not path.exists()


def test_a_writer_says_whether_to_overwrite_and_other_files_stay(path):
    path.mkdir()
    others = ["meta.pt", "model.safetensors", "scheduler.pt"]
    for name in others:
        torch.save({}, path / name)
    careful = dcp.FileSystemWriter(path, overwrite=False)
    ours.save({"n": 1}, storage_writer=careful)
    said = refusal("ALREADY_EXISTS", ours.save, {"n": 2}, storage_writer=careful)
    assert said.startswith("Checkpoint already exists")
    assert shardkeep.read(path) == {"n": 1}
    (path / "manifest").unlink()
    dcp.save({"n": 3}, checkpoint_id=path)
    refusal("ALREADY_EXISTS", ours.save, {"n": 4}, storage_writer=careful)
    ours.save({"n": 5}, storage_writer=dcp.FsspecWriter(f"file://{path}"))
    assert shardkeep.read(path) == {"n": 5}
    assert not [*path.glob("*.distcp"), *path.glob(".metadata")]
    assert all((path / name).exists() for name in others)


def test_the_zstandard_extension_and_install_turn_compression_on(tmp_path):
    state, extensions = {"w": torch.zeros(1 << 18)}, [_extension.ZStandard()]
    ours.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "a", _extensions=extensions))
    ours.install(compress=True)
    dcp.save(state, checkpoint_id=tmp_path / "b")
    ours.uninstall()
    ours.save(state, checkpoint_id=tmp_path / "c")
    sizes = [sum(file.stat().st_size for file in (tmp_path / name).iterdir()) for name in "abc"]
    assert max(sizes[:2]) < sizes[2] / 10


def test_a_background_save_completes_its_future_by_itself(path):
    state = {"w": torch.ones(1 << 18), "log": Log("a")}
    future = ours.async_save(state, storage_writer=dcp.FileSystemWriter(path))
    state["w"].zero_()
    state["log"].lines.clear()
    assert not future.cancel()
    assert concurrent.futures.wait([future], timeout=120).done
    assert future.result().state_dict_metadata.keys() == {"w", "log.lines"}
    assert describe(shardkeep.read(path)) == describe(
        {"log": {"lines": ["a"]}, "w": torch.ones(1 << 18)}
    )


@pytest.mark.parametrize("stages_apart", [False, True])
def test_a_stager_decides_what_a_background_save_returns(path, stages_apart):
    stager = staging.DefaultStager(staging.StagingOptions(False, False, stages_apart, False))
    kind = saver.AsyncCheckpointerType.PROCESS
    got = ours.async_save(
        {"n": 1}, checkpoint_id=path, async_stager=stager, async_checkpointer_type=kind
    )
    assert isinstance(got, saver.AsyncSaveResponse) == stages_apart
    if stages_apart:
        assert got.staging_completion.result() is None
    assert isinstance((got.upload_completion if stages_apart else got).result(), dcp.Metadata)
    stager.close()


def test_a_fault_of_the_storage_comes_from_the_future_and_is_logged(path, caplog):
    ours.save({"n": 1}, checkpoint_id=path)
    future = ours.async_save({"n": 2}, storage_writer=dcp.FileSystemWriter(path, overwrite=False))
    assert isinstance(future.exception(), dcp.CheckpointException)
    assert "already holds a checkpoint" in caplog.text


def test_a_save_that_fails_in_the_background_spares_the_old_step_and_the_next_save(path):
    ours.save({"n": 1}, checkpoint_id=path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        error = ours.async_save({"w": torch.ones(5 << 20)}, checkpoint_id=path).exception()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(error, dcp.CheckpointException)
    assert error.code.name == "STORAGE"
    assert shardkeep.read(path) == {"n": 1}
    ours.save({"n": 2}, checkpoint_id=path)


def test_install_holds_for_functions_taken_at_any_time_until_uninstall(tmp_path):
    def formats(label, save, async_save, load):
        paths = [tmp_path / f"{label}-{name}" for name in ("now", "later")]
        save({"n": 1}, checkpoint_id=paths[0])
        async_save({"n": 1}, checkpoint_id=paths[1]).result()
        for path in paths:
            state = {"n": 0}
            load(state, checkpoint_id=path)
            assert state == {"n": 1}
        return {is_ours(path) for path in paths}

    before, signature = (dcp.save, dcp.async_save, dcp.load), inspect.signature(dcp.save)
    ours.install()
    ours.install()
    after = (saver.save, saver.async_save, loader.load)
    assert inspect.signature(dcp.save) == signature
    assert formats("a", *before) == formats("b", *after) == {True}
    ours.uninstall()
    assert formats("c", *before) == formats("d", *after) == {False}
    with pytest.raises(FileNotFoundError):
        dcp.FileSystemReader(tmp_path / "a-now").read_metadata()


@pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:The argument order")
def test_install_covers_the_older_functions_and_the_utilities(tmp_path, path):
    saved = {"model": {"w": torch.ones(2)}, "groups": [{"lr": 0.5}]}
    dcp.save(saved, checkpoint_id=tmp_path / "stock")
    ours.install()
    dcp.save_state_dict(saved, dcp.FileSystemWriter(path))
    dcp.save(saved, dcp.FileSystemWriter(tmp_path / "positional"))
    assert is_ours(path)
    assert is_ours(tmp_path / "positional")
    for source in [path, tmp_path / "stock"]:
        state = {"groups": [{"lr": 0}]}
        dcp.load_state_dict(state, dcp.FileSystemReader(source))
        assert state["groups"] == saved["groups"]
        found = dcp.FileSystemReader(source).read_metadata().state_dict_metadata
        assert found["model.w"].size == (2,)
        part = loader._load_state_dict_from_keys("groups", checkpoint_id=source)
        assert part == state
        format_utils.dcp_to_torch_save(source, tmp_path / "whole.pt")
        assert describe(torch.load(tmp_path / "whole.pt")) == describe(saved)
    format_utils.torch_save_to_dcp(tmp_path / "whole.pt", tmp_path / "back")
    assert (tmp_path / "back/.metadata").exists()


def test_a_pytorch_with_other_arguments_is_refused_by_install(path, monkeypatch):
    monkeypatch.setattr(loader, "load", lambda state_dict, *, novelty=None: None)
    assert "state_dict_loader.load of PyTorch" in refusal("UNSUPPORTED", ours.install)
    dcp.save({"n": 1}, checkpoint_id=path)
    assert not is_ours(path)
