"""Drives the Python package on a real GPU, with 2 ranks that share it if there is only one.

python gpu_job.py FOLDER GIBIBYTES cuda|cpu

With "cpu" it leaves out what needs streams or device memory, so that CI can run the rest.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep

RANKS = 2
ROUNDS = 3


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def whole(shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def distributed(tensor, mesh, placement):
    """With no collective, since NCCL refuses two ranks on one GPU."""
    part = tensor.chunk(RANKS, placement.dim)[dist.get_rank()] if placement.is_shard() else tensor
    local = part.contiguous().to(mesh.device_type, copy=True)
    return DTensor.from_local(local, mesh, [placement], shape=tensor.shape, stride=tensor.stride())


def check_round_trips(mesh, folder):
    """The large tensors span several of the 20 MiB mappings of an expandable segment."""
    tensors = [
        whole(shape, dtype, seed)
        for seed, (shape, dtype) in enumerate(
            [((3001, 4099), torch.float32), ((1001, 515), torch.bfloat16), ((7, 5), torch.float16)]
        )
    ]
    placements = [Shard(0), Shard(1), Replicate()]
    for turn, saved_as in enumerate(placements):
        saved = [distributed(tensor, mesh, saved_as) for tensor in tensors]
        shardkeep.save_async({"w": saved}, folder / "trip", overwrite=True, lazy=turn == 1).wait()
        for loaded_as in placements:
            expected = [distributed(tensor, mesh, loaded_as) for tensor in tensors]
            loaded = [torch.zeros_like(tensor) for tensor in expected]
            shardkeep.load({"w": loaded}, folder / "trip")
            for got, wanted in zip(loaded, expected, strict=True):
                assert torch.equal(got.to_local(), wanted.to_local()), (saved_as, loaded_as)

    def views(memory):
        return {"columns": memory[:, 1000:3000], "transposed": memory[:, :500].T}

    source = tensors[0].to(mesh.device_type)
    target = torch.zeros_like(source)
    shardkeep.save(views(source), folder / "views")
    shardkeep.load(views(target), folder / "views")
    assert all(torch.equal(views(target)[name], view) for name, view in views(source).items())
    assert not target[:, 3000:].any()
    say("round trips of DTensors and strided views: exact")


def check_differences(device, folder):
    rank = dist.get_rank()
    shardkeep.save({"own": torch.full([100], rank, device=device)}, folder / "own")
    loaded = torch.full([100], -1, device=device)
    shardkeep.load({"own": loaded}, folder / "own")
    assert (loaded == rank).all()
    message = "it was saved"
    try:
        shardkeep.save({"large": torch.full([1 << 20], rank, device=device)}, folder / "large")
    except shardkeep.Error as error:
        message = str(error)
    assert "'large'" in message
    say("tensors that differ between ranks: kept or refused")


def check_side_streams(folder):
    weights, busy, side = (
        torch.zeros(1 << 26, device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    state = {"w": shardkeep.Shard(weights, [RANKS << 26], [dist.get_rank() << 26])}
    for lazy in (False, True):
        with torch.cuda.stream(busy):
            torch.cuda._sleep(1 << 29)
            weights.fill_(1)
            saving = shardkeep.save_async(state, folder / "streams", overwrite=True, lazy=lazy)
            saving.wait_staged()
        with torch.cuda.stream(side):
            weights.fill_(2)
        saving.wait()
        torch.cuda.synchronize()
        shardkeep.load(state, folder / "streams")
        assert (weights == 1).all()
        weights.zero_()
        torch.cuda.synchronize()
    say("a save after work on one side stream, and writes on another: exact")


def check_device_memory(state, folder):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    dist.barrier()
    allocated, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    dist.barrier()
    shardkeep.save_async(state, folder / "memory", lazy=True).wait()
    shardkeep.load(state, folder / "memory")
    assert torch.cuda.max_memory_allocated() == allocated
    change = torch.cuda.mem_get_info()[0] - free
    say(f"device memory: PyTorch's peak unchanged; {free} bytes free before, {change:+} after")


def race(state, folder):
    """The time until each call returns, on the slowest rank."""
    contenders = {
        "save": lambda path: shardkeep.save(state, path) and None,
        "DCP's save": lambda path: dcp.save(state, checkpoint_id=path) and None,
        "stall": lambda path: shardkeep.save_async(state, path).wait,
        "DCP's stall": lambda path: dcp.async_save(state, checkpoint_id=path).result,
    }
    times = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, start in contenders.items():
            dist.barrier()
            began = time.perf_counter()
            finish = start(folder / "race")
            taken = torch.tensor(time.perf_counter() - began)
            if finish is not None:
                finish()
            dist.all_reduce(taken, dist.ReduceOp.MAX)
            times[name].append(taken.item())
            if dist.get_rank() == 0:
                shutil.rmtree(folder / "race")
    for name in ("save", "stall"):
        ours, theirs = (statistics.median(times[n][1:]) for n in (name, f"DCP's {name}"))
        say(f"{name}: {ours:.3f} s; DCP takes {theirs:.3f} s, {theirs / ours:.1f} times that")


def work(rank, folder, gibibytes, device):
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.cuda.init()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    say(f"PyTorch {torch.__version__} on {name} {os.environ.get('PYTORCH_CUDA_ALLOC_CONF', '')}")
    mesh = DeviceMesh(device, list(range(RANKS)))
    check_round_trips(mesh, folder)
    check_differences(device, folder)
    layer = whole((2048, 4096), torch.bfloat16, 0)
    count = max(1, int(gibibytes * 2**30 / layer.nbytes))
    state = {str(n): distributed(layer, mesh, Shard(0)) for n in range(count)}
    if device == "cuda":
        check_side_streams(folder)
        check_device_memory(state, folder)
    race(state, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        arguments = (Path(scratch), float(sys.argv[2]), sys.argv[3])
        # This process has not touched CUDA, so it may fork.
        torch.multiprocessing.start_processes(work, arguments, RANKS, start_method="fork")
