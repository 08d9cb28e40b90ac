"""`inspect` and `commit_time`."""

import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, refusal
from tools import DATA, entries, write_raw

import shardkeep
from shardkeep import TensorInfo


def test_a_listing_has_each_tensor_and_value_and_none_of_the_notes(path):
    state = {
        "model": torch.nn.Linear(3, 2, dtype=torch.bfloat16),
        "history": [np.zeros(5, np.int16), torch.ones(())],
        "step": 7,
        "own": shardkeep.PerRank(1),
    }
    shardkeep.save_async(state, path)
    listing = shardkeep.inspect(path)
    assert list(listing.tensors.items()) == [
        ("history.0", TensorInfo(torch.int16, (5,))),
        ("history.1", TensorInfo(torch.float32, ())),
        ("model.bias", TensorInfo(torch.bfloat16, (2,))),
        ("model.weight", TensorInfo(torch.bfloat16, (2, 3))),
    ]
    assert listing.values == ["own", "step"]
    assert list(listing.keys) == sorted([*listing.tensors, *listing.values])
    assert (listing.keys["history.1"], listing.keys["step"]) == (("history", 1), ("step",))


def test_two_paths_with_one_dotted_name_are_both_listed(path):
    shardkeep.save({"a": {"b": torch.ones(1)}, "a.b": torch.ones(2)}, path)
    shapes = {name: tensor.shape for name, tensor in shardkeep.inspect(path).tensors.items()}
    assert shapes == {"a.b": (2,), "('a', 'b')": (1,)}


def test_packed_dtypes_are_listed_as_a_load_would_want_them(tmp_path):
    header = {
        "__metadata__": {"format": "pt"},
        "four": {"dtype": "F4", "shape": [2, 4], "data_offsets": [0, 4]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [4, 7]},
    }
    listing = shardkeep.inspect(write_raw(tmp_path / "packed.safetensors", header, bytes(7)))
    assert listing.values == []
    assert listing.tensors == {
        "four": TensorInfo(torch.float4_e2m1fn_x2, (2, 2)),
        "six": TensorInfo("F6_E2M3", (4,)),
    }


@pytest.mark.parametrize(
    "example",
    [
        "hf-llama-tiny",
        "dcp-torch213-3rank-fsdp2",
        "megatron-dense-tp2/ckpt",
        "torchsave-torch213-tied/pytorch_model.bin",
    ],
)
def test_other_formats_are_listed_as_they_are_read(example):
    source = DATA / example
    listing, state = shardkeep.inspect(source), shardkeep.read(source)
    assert listing.tensors
    assert listing.keys.keys() == entries(source).keys() - {"__metadata__"}
    for name, tensor in listing.tensors.items():
        item = state
        for step in listing.keys[name]:
            item = item[step]
        assert (tensor.dtype, tensor.shape) == (item.dtype, item.shape)


def save_and_list(path):
    rank = dist.get_rank()
    rows = shardkeep.Shard(torch.ones(2, 3), (6, 3), (2 * rank, 0))
    shardkeep.save({"rows": rows, "differs": torch.full([2], rank), "rank": rank}, path)
    alone = shardkeep.inspect(path) if rank == 1 else None
    return shardkeep.default_checkpointer().inspect(path), alone


def test_ranks_list_whole_tensors_together_or_alone(path):
    (first, _), (second, alone), (third, _) = on_ranks(3, save_and_list, path)
    assert first == second == third == alone
    assert first.values == ["rank"]
    assert first.tensors == {
        "differs": TensorInfo(torch.int64, (2,)),
        "rows": TensorInfo(torch.float32, (6, 3)),
    }


def test_a_listing_reads_no_tensor_data(path):
    shardkeep.save({"w": torch.ones(1000)}, path)
    next(path.glob("data-*")).write_bytes(b"")
    assert shardkeep.inspect(path).tensors["w"].shape == (1000,)
    refusal("CORRUPT", shardkeep.read, path)


@pytest.mark.parametrize("pattern", ["manifest", "index-*"])
def test_damage_to_the_metadata_is_an_error_that_names_the_file(path, pattern):
    shardkeep.save({"w": torch.ones(2)}, path)
    file = next(path.glob(pattern))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert file.name in refusal("CORRUPT", shardkeep.inspect, path)


def test_a_path_without_a_finished_checkpoint_has_no_listing_and_no_commit_time(path):
    def why_not():
        assert shardkeep.commit_time(path) is None
        return refusal("NOT_FOUND", shardkeep.inspect, path)

    assert "does not exist" in why_not()
    path.mkdir()
    assert "holds no checkpoint" in why_not()
    shardkeep.save({"w": torch.ones(2)}, path)
    (path / "manifest").unlink()
    assert "never committed" in why_not()
    for call in (shardkeep.inspect, shardkeep.commit_time):
        assert "URL" in refusal("UNSUPPORTED", call, "scheme://bucket/step")


def test_the_commit_time_is_that_of_the_last_save_in_our_own_format(path, monkeypatch):
    shardkeep.save({"step": 1}, path)
    os.utime(path / "manifest", (5, 5))
    monkeypatch.setenv("HOME", str(path.parent))
    assert shardkeep.commit_time(f"~/{path.name}") == 5
    shardkeep.save({"step": 2}, path, overwrite=True)
    assert 5 < shardkeep.commit_time(path) <= time.time()
    for other in (DATA / "hf-llama-tiny", DATA / "README.md"):
        assert shardkeep.commit_time(other) is None
    (path.parent / "loop").symlink_to("loop")
    assert "loop" in refusal("STORAGE", shardkeep.commit_time, path.parent / "loop")
