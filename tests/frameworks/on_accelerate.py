"""What the tests of the hooks for Accelerate and for the Trainer share."""

import contextlib
import gc
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from ranks import describe, on_ranks, preload
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import shardkeep

preload("transformers.trainer", "peft", "torchdata.stateful_dataloader", "shardkeep.transformers")

FSDP1 = {"fsdp_version": 1, "use_orig_params": True, "sync_module_states": False}


def start_afresh():
    """As a new process would find Accelerate. A single rank is one with no process group."""
    gc.freeze()  # The Trainer collects garbage, and would go through all that has been imported.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized() and dist.get_world_size() == 1:
        dist.destroy_process_group()
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        dist.barrier()


def turn_on_fsdp(accelerator, **options):
    """What Accelerate does with an FSDP plugin, but only on GPUs. All that follows is its own."""
    defaults = {"fsdp_version": 2, "auto_wrap_policy": "no_wrap"}
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**defaults | options)
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.device = PartialState().device = torch.device("cpu")  # FSDP1 refuses "cpu:0".


def is_sharded(model):
    if isinstance(model, FullyShardedDataParallel):
        return model._handle.uses_sharded_strategy
    model.state_dict()  # FSDP2 then puts its shards back.
    return all(
        isinstance(each, DTensor) and each.to_local().numel() < each.numel()
        for each in model.parameters()
    )


def whole(item):
    """Comparable bit for bit, however it is sharded or wrapped."""
    if isinstance(item, FullyShardedDataParallel):  # This rank's part will do.
        return whole(dict(item.named_parameters()))
    if isinstance(item, torch.nn.Module):
        return {name.removeprefix("module."): whole(x) for name, x in item.state_dict().items()}
    if isinstance(item, dict):
        return {name: whole(part) for name, part in item.items()}
    return describe(item.full_tensor() if isinstance(item, DTensor) else item)


@contextlib.contextmanager
def before_commit(name, action):
    """The thread that saves to the folder `name` calls `action` when only the commit is left."""
    save_async = shardkeep.Checkpointer.save_async

    def watched(self, state, path, **options):
        def progress(now):
            if now.phase == "commit" and path.name == name:
                action()

        return save_async(self, state, path, progress=progress, **options)

    with mock.patch.object(shardkeep.Checkpointer, "save_async", watched):
        yield


def _until_killed(name, work, *arguments):
    with before_commit(name, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        work(*arguments)


def killed_while_saving(name, size, work, *arguments):
    with pytest.raises(AssertionError, match="ended with -9"):
        on_ranks(size, _until_killed, name, work, *arguments)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
