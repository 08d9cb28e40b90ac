"""Accelerators. There is none here, so CPU tensors and the simulated driver stand in."""

import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
from ranks import describe, on_ranks, refusal
from tools import BUILD, ROOT, entries, run

import shardkeep
from shardkeep._torch import _tensors


@pytest.fixture
def copies(monkeypatch):
    """Sends CPU tensors the way of XPU, ROCm and MPS ones, and lists the sizes of the copies."""
    sizes, copy_rows = [], _tensors._copy_rows

    def counted(*arguments):
        sizes.append(arguments[-1] * arguments[-2])
        copy_rows(*arguments)

    monkeypatch.setattr(_tensors, "is_native", lambda device: False)
    monkeypatch.setattr(_tensors, "_copy_rows", counted)
    return sizes


def arrangements(fill):
    large, odd = fill(3000, 2000), fill(9, 700, 5)
    return {
        "large": large,
        "tied": large,
        "transposed": fill(300, 500).T,
        "stepped": odd[1::2, 3:, ::2],
        "between": odd[0],
        "narrow": fill(5000, 8).bfloat16()[:, 2:4],
        "scalar": fill(1)[0],
        "empty": fill(0, 3),
    }


@pytest.mark.parametrize("lazy", [False, True])
def test_other_accelerators_stream_through_a_small_pool_by_torch_copies(path, copies, lazy):
    state, loaded = arrangements(torch.randn), arrangements(torch.zeros)
    report = shardkeep.save_async(state, path, lazy=lazy, staging_bytes=4 << 20).wait()
    assert sum(copies) >= report.bytes > 20 << 20
    assert entries(path)["large"]["tied_to"] == "tied"
    copies.clear()
    shardkeep.load(loaded, path, staging_bytes=4 << 20)
    assert sum(copies) == report.bytes
    assert max(copies) <= 1 << 20
    assert describe(loaded) == describe(shardkeep.read(path)) == describe(state)
    assert not loaded["stepped"]._base[2::2].any()


def test_other_accelerators_get_casts_and_padding(path, copies):
    weights = torch.randn(13, 300)
    shardkeep.save({"w": weights}, path)
    padded = torch.ones(16, 300, dtype=torch.bfloat16)
    shardkeep.load({"w": shardkeep.Shard(padded, (16, 300), (0, 0), padded=True)}, path)
    assert torch.equal(padded, torch.cat([weights, torch.zeros(3, 300)]).bfloat16())


def test_a_copy_that_torch_refuses_is_a_device_error(path, copies, monkeypatch):
    monkeypatch.setattr(_tensors, "_copy_rows", lambda *_: torch.ones(2).view(3))
    assert "is invalid for input" in refusal("DEVICE", shardkeep.save, {"w": torch.ones(9)}, path)
    assert not path.exists()


def share_and_gather(path):
    _tensors.is_native = lambda device: False
    weights = torch.arange(2.0**23)
    shardkeep.save({"w": weights}, path)
    loaded = torch.zeros_like(weights)
    assert shardkeep.load({"w": loaded}, path, replicas="read_once").bytes == 16 << 20
    assert torch.equal(loaded, weights)
    return describe(shardkeep.gather(loaded[: dist.get_rank() + 1]))


def test_other_accelerators_read_once_and_gather(path):
    assert on_ranks(2, share_and_gather, path)[0] == describe(torch.tensor([0.0, 0.0, 1.0]))


def test_cuda_tensors_take_the_native_path_on_their_own_device_and_stream(path):
    variables = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "tests/simulator")}
    shown = run(sys.executable, ROOT / "tests/python/on_simulator.py", path, env=variables).stdout
    assert shown == "contexts on [3]\n"
    assert torch.equal(shardkeep.read(path)["w"], torch.full((300, 200), 7, dtype=torch.uint8))


def test_free_memory_is_the_back_ends_figure_or_an_error(monkeypatch):
    host = shardkeep.memory_info()
    assert 0 < host.free < host.total == shardkeep.memory_info(torch.device("cpu")).total
    figures = {"memory_allocated": lambda *_: 1, "current_allocated_memory": lambda: 1}
    asked = types.SimpleNamespace(mem_get_info=lambda device: (10 + device.index, 99), **figures)
    monkeypatch.setattr(torch, "xpu", asked)
    assert shardkeep.memory_info("xpu:2") == (12, 99)
    monkeypatch.setattr(torch, "cuda", asked)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert shardkeep.memory_info("cuda:1") == (11, 99)
    assert "does not say" in refusal("UNSUPPORTED", shardkeep.memory_info, "mps")
