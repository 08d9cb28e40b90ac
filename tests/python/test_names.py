"""Finds keys by their dotted names, renames them, reads some, and suggests the nearest."""

import logging

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardkeep


def network(first="old"):
    return nn.ModuleDict({first: nn.Linear(3, 4), "head": nn.Linear(4, 2)})


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters())
    first, head = model.values()
    head(first(torch.ones(2, 3))).sum().backward()
    optimizer.step()
    return optimizer


@pytest.fixture
def saved(tmp_path):
    model = network()
    state = {
        "model": model,
        "optimizer": trained(model),
        "history": [torch.ones(2), np.arange(3)],
        "metrics": {"loss": 1.5, "epoch": 2},
        "rng": shardkeep.PerRank(7),
        "a.b": torch.zeros(1),
        "a": {"b": torch.ones(1)},
    }
    shardkeep.save(state, tmp_path / "saved")
    return tmp_path / "saved", state


def test_every_listed_name_loads_and_reads_by_itself(saved):
    path, _ = saved
    listing, whole = shardkeep.inspect(path), shardkeep.read(path)
    assert {"model.old.bias", "history.1", "a.b", "('a', 'b')", "rng"} <= listing.keys.keys()
    for name, key in listing.keys.items():
        expected = whole
        for step in key:
            expected = expected[step]
        wanted = {name: None}
        shardkeep.load(wanted, path, per_rank="all")
        assert describe(wanted[name]) == describe(expected), name
        assert shardkeep.read(path, include=[name]), name
        if info := listing.tensors.get(name):
            for kind in (dict, shardkeep.FlatState):
                tensor = torch.full(info.shape, 9, dtype=info.dtype)
                shardkeep.load(kind({name: tensor}), path)
                assert torch.equal(tensor, torch.as_tensor(expected)), name


def test_flat_names_load_into_a_nested_state_and_strictly(tmp_path):
    model, fresh = network(), network()
    flat = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(flat | {"other": torch.ones(1)}, tmp_path / "flat.safetensors")
    assert shardkeep.load({"model": fresh}, tmp_path / "flat.safetensors").unused == ["other"]
    assert describe(fresh.state_dict()) == describe(model.state_dict())

    shardkeep.save(flat | {"model.extra": torch.ones(1)}, tmp_path / "more")
    message = refusal("MISMATCH", shardkeep.load, {"model": fresh}, tmp_path / "more")
    assert "'model.extra' is stored, but no rank asks" in message


def test_a_key_is_not_taken_for_a_part_of_a_shorter_one(tmp_path):
    shardkeep.save({"w": torch.ones(1), "w.scale": 2, "n": {"x": 1}, "n.y": 3}, tmp_path / "c")
    state = {"w": torch.zeros(1), "n": None}
    assert shardkeep.load(state, tmp_path / "c").unused == ["n.y", "w.scale"]
    assert state["n"] == {"x": 1}


def test_one_pattern_renames_a_layer_in_the_model_and_its_optimizer(saved):
    path, old = saved
    model = network("new")
    state = {"net": model, "optimizer": torch.optim.AdamW(model.parameters()), "past": None}
    rename = {r"\bold\.": "new.", r"\bmodel\.": "net.", "^history": "past"}
    shardkeep.load(state, path, rename=rename)
    assert torch.equal(model["new"].weight, old["model"]["old"].weight)
    assert describe(state["optimizer"].state_dict()) == describe(old["optimizer"].state_dict())
    assert describe(state["past"]) == describe(old["history"])  # The array is still an array.


def test_a_rename_can_add_and_remove_a_level(saved, tmp_path):
    path, old = saved
    bare = network()
    shardkeep.load(bare, path, rename={r"^model\.": ""}, strict=False)
    shardkeep.save(bare, tmp_path / "bare")
    outer = nn.ModuleDict({"inner": network()})
    shardkeep.load({"model": outer}, tmp_path / "bare", rename={"^": "model.inner."})
    assert describe(outer["inner"].state_dict()) == describe(old["model"].state_dict())


def test_a_renamed_key_is_missing_under_its_old_name(saved):
    path, _ = saved
    state, rename = {"metrics": {"loss": 0, "error": 0, "epoch": 0}}, {"loss": "error"}
    message = refusal("MISMATCH", shardkeep.load, state, path, rename=rename)
    assert "'metrics.loss' is renamed to something else" in message
    assert shardkeep.load(state, path, rename=rename, strict=False).missing == ["metrics.loss"]
    assert state == {"metrics": {"loss": 0, "error": 1.5, "epoch": 2}}


def test_a_bad_rename_is_refused_and_an_idle_one_is_logged(saved, caplog):
    path, _ = saved
    for rename, words in [
        ({"loss": "epoch"}, "the name 'metrics.epoch'"),
        ({"(": ""}, "cannot rename '('"),
        ({"loss": r"\1"}, "invalid group"),
        ({"^rng$": ""}, "leaves 'rng' no name"),
        (["a=b"], "must be a dict"),
    ]:
        state = {"metrics": None}
        assert words in refusal("INVALID_ARGUMENT", shardkeep.load, state, path, rename=rename)
    with caplog.at_level(logging.WARNING, "shardkeep"):
        shardkeep.load({"metrics": None}, path, rename={"absent": "x"})
    assert "'absent' changes no stored name" in caplog.text


def test_read_takes_only_what_is_included(saved):
    path, old = saved
    moved = []
    part = shardkeep.read(path, include=["model.head.*", "*.loss"], progress=moved.append)
    head = {f"head.{name}": t for name, t in sorted(old["model"]["head"].state_dict().items())}
    assert describe(part) == describe({"metrics": {"loss": 1.5}, "model": head})
    assert max(progress.total_bytes for progress in moved) < 1000
    assert describe(shardkeep.read(path, include="history.1")) == describe(
        {"history": {1: np.arange(3)}}
    )
    assert shardkeep.read(path, include=[]) == {}
    assert "as in 'model.*'" in refusal("MISMATCH", shardkeep.read, path, include=["model"])
    assert "key is 'model'" in refusal("MISMATCH", shardkeep.read, path, include=["modle.*"])


def test_a_missing_key_comes_with_the_nearest_stored_one(saved):
    path, _ = saved

    def message(state, **options):
        return refusal("MISMATCH", shardkeep.load, state, path, **options)

    assert "nearest stored key is 'model.old.weight'" in message({"model": network("odd")})
    assert "nearest stored key is 'model.head.bias'" in message({"head.bias": torch.ones(2)})
    assert "nearest stored key is 'metrics'" in message({"metrcs": None})
    assert "nearest stored key is 'metrics'" in message({"metrcs": None}, strict=False)
    assert "nearest" not in message({"something else": None})


def sharded(model):
    for layer in model.values():
        fully_shard(layer)
    return model


def rename_on_ranks(folder):
    rank = dist.get_rank()
    model = sharded(network())
    own = {
        "counts": {f"file-{rank}": rank, "total": 5},
        "seed": rank,
        "rng": shardkeep.PerRank(rank),
    }
    shardkeep.save({"model": model, "own": own}, folder / "c")

    fresh = sharded(network("new"))
    state = {"model": fresh, "mine": {"counts": None, "seed": None, "rng": shardkeep.PerRank()}}
    shardkeep.load(state, folder / "c", rename={r"\.old\.": ".new.", "^own": "mine"})
    assert torch.equal(fresh["new"].weight.full_tensor(), model["old"].weight.full_tensor())
    assert state["mine"] == own

    name = ["model.head.bias", "own.seed"][rank]
    wanted = {name: None}
    shardkeep.load(wanted, folder / "c")
    bias = model["head"].bias.full_tensor()
    assert describe(wanted[name]) == describe([bias, 1][rank])
    return refusal(
        "INVALID_ARGUMENT", shardkeep.load, state, folder / "c", rename={"()"[rank:]: ""}
    )


def test_renames_keep_shards_and_what_each_rank_had(tmp_path):
    first, second = on_ranks(2, rename_on_ranks, tmp_path)
    assert first == second
    assert "rank 1: cannot rename ')'" in first
    state, rename = {"mine": {"seed": -1, "rng": shardkeep.PerRank(-1)}}, {"^own": "mine"}
    report = shardkeep.load(
        state, tmp_path / "c", rename=rename, per_rank="own_or_skip", strict=False
    )
    assert report.missing == ["mine.rng", "mine.seed"]
    assert (state["mine"]["seed"], state["mine"]["rng"].value) == (-1, -1)
    shardkeep.load(state, tmp_path / "c", rename=rename, per_rank="first", strict=False)
    assert (state["mine"]["seed"], state["mine"]["rng"].value) == (0, 0)
