"""The real GPT-2 weights, which are downloaded once into the Hugging Face cache."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tools import BIN, convert, entries, inspect, mpirun, peak_mebibytes
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="module")
def gpt2():
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
        hf_hub_download("openai-community/gpt2", name)
    return Path(hf_hub_download("openai-community/gpt2", "model.safetensors")).parent


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_four_ranks_then_three_on_another_axis_then_an_export_is_bit_identical(gpt2, folder):
    convert(gpt2, folder / "four", "--ranks", 4, "--shard", "*=0")
    mpirun(3, BIN / "example-reshard", folder / "four", folder / "three")
    convert(folder / "three", folder / "export", "--to", "safetensors", "--max-file-size", "200MB")

    def extents(name):
        return sorted(piece["extent"] for piece in entries(folder / name)["wte.weight"]["pieces"])

    assert extents("four") == [[12562, 768]] + [[12565, 768]] * 3
    assert extents("three") == [[50257, 256]] * 3
    seen = []
    with safe_open(gpt2 / "model.safetensors", "np") as original:
        for file in (folder / "export").glob("*.safetensors"):
            with safe_open(file, "np") as exported:
                for name in exported.keys():  # noqa: SIM118
                    a, b = original.get_tensor(name), exported.get_tensor(name)
                    assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name
                    seen.append(name)
        assert sorted(seen) == sorted(original.keys())
    assert inspect("diff", gpt2, folder / "export").stdout == "identical\n"


@pytest.mark.parametrize("mebibytes", [8, 64])
def test_a_conversion_stays_within_its_memory(gpt2, folder, mebibytes):
    steps = [
        [gpt2, folder / "a", "--ranks", 3, "--shard", "*=-1"],
        [folder / "a", folder / "b", "--to", "dcp", "--ranks", 2, "--shard", "*=0"],
        [folder / "b", folder / "c.safetensors", "--dtype", "f64"],
    ]
    for step in steps:
        assert peak_mebibytes(*step, "--memory", f"{mebibytes}MiB") <= mebibytes + 32


def test_through_dcp_and_shardkeep_and_back_the_logits_are_identical(gpt2, folder):
    convert(gpt2, folder / "dcp", "--to", "dcp", "--ranks", 3, "--shard", "*=-1")
    mpirun(2, BIN / "ckpt-convert", folder / "dcp", folder / "ours", "--ranks", 4, "--shard", "*=0")
    convert(folder / "ours", folder / "back", "--to", "safetensors", "--max-file-size", "200MB")

    def logits(path):
        words = AutoTokenizer.from_pretrained(path)("Keep the shards", return_tensors="pt")
        return AutoModelForCausalLM.from_pretrained(path)(**words).logits

    assert torch.equal(logits(folder / "back"), logits(gpt2))
