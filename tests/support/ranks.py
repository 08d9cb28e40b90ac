"""Runs a function on real torch.distributed ranks, and compares nested states."""

import collections
import contextlib
import io
import multiprocessing
import os
import pickle
import runpy
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardkeep

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rank_server"])
_preloaded = []


def preload(*modules):
    """Ranks are forked from a server that has imported these, which saves ten seconds for each."""
    _preloaded.extend(modules)
    os.environ["SHARDKEEP_TEST_PRELOAD"] = " ".join(_preloaded)


preload("pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")
preload("transformers.models.llama.modeling_llama", "ranks")


def _in_group(rank, size, folder, work, *arguments):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    return work(*arguments)


def _as_script(rank, size, folder, port, script, *arguments):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    variables["TORCHELASTIC_USE_AGENT_STORE"] = True
    os.environ.update({name: str(value) for name, value in variables.items()})
    sys.argv = [str(word) for word in (script, *arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        runpy.run_path(str(script), run_name="__main__")
    return shown.getvalue()


def _as_rank(rank, size, folder, start, arguments):
    try:
        torch.set_num_threads(1)
        outcome = (True, start(rank, size, folder, *arguments))
    except BaseException:
        outcome = (False, traceback.format_exc())
    (folder / f"{rank}.new").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.new").rename(folder / str(rank))
    # A rank that left early would look to the others like a fault.
    while not (folder / "over").exists():
        time.sleep(0.01)


def on_ranks(size, work, *arguments):
    """Returns what `work(*arguments)` returns on each rank."""
    return _fork_ranks(size, _in_group, work, *arguments)


def script_on_ranks(size, script, *arguments):
    """Runs a script in the environment that torchrun gives it. Returns what the ranks print."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return "".join(_fork_ranks(size, _as_script, store.port, script, *arguments))


def _fork_ranks(size, start, *arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _context.Process(target=_as_rank, args=(rank, size, folder, start, arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            results, deadline = {}, time.monotonic() + 240
            while len(results) < size:
                assert time.monotonic() < deadline, f"only {list(results)} have finished"
                for rank in set(range(size)) - results.keys():
                    assert ranks[rank].is_alive(), f"rank {rank} ended with {ranks[rank].exitcode}"
                    if (folder / str(rank)).exists():
                        succeeded, results[rank] = pickle.loads((folder / str(rank)).read_bytes())
                        assert succeeded, f"rank {rank}: {results[rank]}"
                time.sleep(0.01)
            (folder / "over").touch()
            for process in ranks:
                process.join(60)
                assert process.exitcode == 0
            return [results[rank] for rank in range(size)]
        finally:
            for process in ranks:
                process.kill()


def refusal(code, work, *arguments, **options):
    """The message of the Error that the call must raise."""
    with pytest.raises(shardkeep.Error) as raised:
        work(*arguments, **options)
    assert raised.value.code.name == code, raised.value
    return str(raised.value)


def bits(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().tobytes()


def describe(item):
    """Equal for two states just when they have the same types and the same bits."""
    if isinstance(item, torch.Tensor):
        return ("tensor", str(item.dtype), tuple(item.shape), bits(item))
    if isinstance(item, np.ndarray | np.generic):
        return (type(item).__name__, str(item.dtype), item.shape, item.tobytes())
    if isinstance(item, dict):
        return (type(item).__name__, {repr(key): describe(part) for key, part in item.items()})
    if isinstance(item, list | tuple | collections.deque):
        return (type(item).__name__, [describe(part) for part in item])
    return (type(item).__name__, item if isinstance(item, set | frozenset) else repr(item))
