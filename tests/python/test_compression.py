"""Compression, through the package and the tools."""

import re

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from ranks import describe, on_ranks
from tools import convert, inspect

import shardkeep


def size_of(folder):
    """Without the tokenizer that a conversion brings along, if it is in the Hugging Face cache."""
    own = ("data-", "index-", "manifest")
    return sum(file.stat().st_size for file in folder.iterdir() if file.name.startswith(own))


def weights():
    return torch.randn(1024, 1024, generator=torch.Generator().manual_seed(1)).bfloat16()


@pytest.mark.parametrize("call", ["save", "save_async", "manager"])
def test_every_kind_of_save_compresses(path, call):
    state = {"w": weights(), "step": 3}
    if call == "manager":
        manager = shardkeep.Manager(path)
        manager.save(1, state, compress=True)
        path = manager.path_of(1)
    elif call == "save":
        shardkeep.save(state, path, compress=True)
    else:
        shardkeep.save_async(state, path, compress=True).wait()
    assert size_of(path) < 0.68 * 2**21
    assert describe(shardkeep.read(path)) == describe(state)


def save_rows_and_load_columns(path):
    start = 512 * dist.get_rank()
    rows = shardkeep.Shard(weights()[start : start + 512], (1024, 1024), (start, 0))
    shardkeep.save({"w": rows}, path, compress=True)
    columns = torch.zeros(1024, 512, dtype=torch.float32)
    shardkeep.load({"w": shardkeep.Shard(columns, (1024, 1024), (0, start))}, path)
    return torch.equal(columns, weights()[:, start : start + 512].float())


def test_rows_load_as_columns_of_another_dtype(path):
    assert on_ranks(2, save_rows_and_load_columns, path) == [True, True]


def test_trained_weights_shrink_below_68_percent_and_come_back(tmp_path):
    source = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    convert(source, tmp_path / "raw")
    said = convert(tmp_path / "raw", tmp_path / "small", "--compress", "--memory", "8MiB").stderr
    mebibytes = float(re.search(r"([\d.]+) MiB in 1 file", said)[1])
    assert mebibytes == pytest.approx(size_of(tmp_path / "small") / 2**20, abs=0.5)
    assert size_of(tmp_path / "small") < 0.68 * size_of(tmp_path / "raw")
    inspect("verify", tmp_path / "small")
    convert(tmp_path / "small", tmp_path / "back.safetensors", "--memory", "8MiB")
    inspect("diff", source, tmp_path / "back.safetensors")
    inspect("diff", source, tmp_path / "small")


@pytest.mark.parametrize("to", ["safetensors", "dcp"])
def test_only_shardkeeps_own_format_is_compressed(tmp_path, to):
    refused = convert(tmp_path, tmp_path / "out", "--to", to, "--compress", status=2)
    assert "--compress is for a Shardkeep checkpoint" in refused.stderr
