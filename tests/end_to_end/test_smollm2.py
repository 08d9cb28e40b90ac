"""The main job, on real weights: train, be killed, resume on more ranks, export, and serve."""

import ctypes
import hashlib
import mmap
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from ranks import bits, on_ranks
from tools import convert
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import shardkeep

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = torch.arange(100, 116)[None]


def keep_memory_in_huge_pages():
    """By default malloc maps large tensors afresh, and page faults take a third of the time."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(3 << 30)
    trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX.
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(most_mappings, 0)
    libc.malloc.restype = ctypes.c_void_p
    if heap := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(heap - heap % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(heap))


def start(source):
    keep_memory_in_huge_pages()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state):
    words = WORDS + dist.get_rank()
    state["model"](words, labels=words).loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def row_digests(tensor):
    rows = tensor.detach().to_local().numpy().reshape(-1, tensor.shape[1:].numel())
    return b"".join(hashlib.sha256(row).digest() for row in rows)


def fingerprint(state):
    """Of every bit. Ranks hold whole rows, so the rows' digests are the same on any number."""
    digest, own = hashlib.sha256(), []
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state[parameter]
        own += map(row_digests, (parameter, moments["exp_avg"], moments["exp_avg_sq"]))
        digest.update(bits(moments["step"]))
    of_ranks = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own)
    for parts in zip(*of_ranks, strict=True):
        digest.update(b"".join(parts))
    groups = state["optimizer"].state_dict()["param_groups"]
    return digest.hexdigest(), groups, state["scheduler"].state_dict()


def train_until_killed(source, folder):
    state, manager = start(source), shardkeep.Manager(folder / "run", keep=1)
    train(state)
    saved = fingerprint(state)
    with torch.no_grad():
        logits = state["model"].eval()(WORDS).logits
    state["model"].train().reshard()
    saving = manager.save_async(1, state, lazy=True)
    train(state)
    saving.wait()
    if dist.get_rank() == 0:
        torch.save((saved, logits), folder / "expected")

    def die_while_writing(progress):
        if progress.phase == "write" and progress.bytes > 0:
            os.kill(os.getpid(), signal.SIGKILL)

    manager.save_async(2, state, lazy=True, progress=die_while_writing).wait()


def resume(source, folder):
    state, manager = start(source), shardkeep.Manager(folder / "run", keep=1)
    assert manager.restore(state) == 1
    assert (manager.last_restore.unused, manager.last_restore.cast) == ([], [])
    resumed = fingerprint(state)
    manager.save_async(2, state, lazy=True).wait()
    train(state)
    return resumed


def test_a_killed_run_resumes_on_more_ranks_bit_for_bit_and_exports_equal_logits(tmp_path):
    source = Path(snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    try:
        with pytest.raises(AssertionError, match=r"ended with -9|lost contact"):
            on_ranks(2, train_until_killed, source, tmp_path)
        saved, logits = torch.load(tmp_path / "expected")
        assert on_ranks(3, resume, source, tmp_path) == [saved] * 3
        assert [step.name for step in (tmp_path / "run").iterdir()] == ["step-2"]

        options = [
            "--config",
            source / "config.json",
            "--include",
            "model.*",
            "--rename",
            r"^model\.=",
        ]
        convert(tmp_path / "run", tmp_path / "export", "--to", "safetensors", *options)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
        original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As on the ranks, so that sums have one order.
        assert torch.equal(exported(WORDS).logits, logits)
        assert not torch.equal(original(WORDS).logits, logits)
        torch.set_num_threads(threads)
    finally:
        shutil.rmtree(tmp_path)
