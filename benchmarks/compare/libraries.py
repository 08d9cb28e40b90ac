"""How each contender saves and loads. A save is durable when it returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import shardkeep
import shardkeep.dcp
from compare.state import State, page_aligned

Wait = Callable[[], object]


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def own_file(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return folder / str(dist.get_rank())


class Library:
    family: str
    name: str
    loads_in_place = True
    reshards = True

    def save(self, state: State, path: Path) -> None:
        raise NotImplementedError

    def load(self, state: State, path: Path) -> None:
        raise NotImplementedError

    def save_async(self, state: State, path: Path) -> Wait:
        raise NotImplementedError


class Plain(Library):
    """System calls on the state's own memory, one file a rank, with no checksum."""

    family = "plain"
    CALL_BYTES = 8 << 20

    def __init__(self, direct: bool) -> None:
        self.name = "Plain, direct" if direct else "Plain, buffered"
        self._flags = os.O_DIRECT if direct else 0

    @staticmethod
    def can_go_direct(folder: Path) -> bool:
        try:
            os.close(os.open(own_file(folder), os.O_WRONLY | os.O_CREAT | os.O_DIRECT))
        except OSError:
            return False
        finally:
            own_file(folder).unlink(missing_ok=True)
        return True

    def save(self, state: State, path: Path) -> None:
        file = os.open(own_file(path), os.O_WRONLY | os.O_CREAT | self._flags, 0o666)
        rest = memoryview(state.memory)
        while rest:
            rest = rest[os.write(file, rest[: self.CALL_BYTES]) :]
        os.fsync(file)
        os.close(file)
        sync(path)

    def load(self, state: State, path: Path) -> None:
        file = os.open(own_file(path), os.O_RDONLY | self._flags)
        rest = memoryview(state.memory)
        while rest and (got := os.readv(file, [rest[: self.CALL_BYTES]])):
            rest = rest[got:]
        os.close(file)


class Memcpy(Library):
    family, name = "plain", "Plain memcpy"

    def __init__(self, size: int) -> None:
        self._copy = page_aligned(size)

    def save_async(self, state: State, path: Path) -> Wait:
        self._copy[:] = state.memory
        return lambda: None


class Shardkeep(Library):
    family = "shardkeep"

    def __init__(self, compress: bool = False, replicas: Any = "auto") -> None:
        self.name = "Shardkeep, compressed" if compress else "Shardkeep"
        self.name += "" if replicas == "auto" else f", {replicas}"
        self._compress, self._replicas = compress, replicas
        self._checkpointer = shardkeep.Checkpointer()

    def save(self, state: State, path: Path) -> None:
        self._checkpointer.save(state.tensors, path, compress=self._compress)

    def load(self, state: State, path: Path) -> None:
        self._checkpointer.load(state.tensors, path, replicas=self._replicas)

    def save_async(self, state: State, path: Path) -> Wait:
        return self._checkpointer.save_async(state.tensors, path, compress=self._compress).wait


class ShardkeepDcp(Library):
    """Shardkeep through DCP's signatures."""

    family, name = "shardkeep", "shardkeep.dcp"

    def __init__(self) -> None:
        shardkeep.default_checkpointer().release()  # So it starts with no pool, as others do.

    def save(self, state: State, path: Path) -> None:
        shardkeep.dcp.save(state.tensors, checkpoint_id=path)

    def load(self, state: State, path: Path) -> None:
        shardkeep.dcp.load(state.tensors, checkpoint_id=path)

    def save_async(self, state: State, path: Path) -> Wait:
        future = shardkeep.dcp.async_save(state.tensors, checkpoint_id=path)
        return lambda: future.result()


class Dcp(Library):
    """Tuned, it has two writer threads, the plan cache, and a stager that keeps its memory."""

    family = "dcp"

    def __init__(self, tuned: bool = False) -> None:
        self.name = "DCP, tuned" if tuned else "DCP"
        self._tuned = tuned
        self._stager = None
        if tuned:  # The options that are off are for a GPU, or for another process.
            self._stager = DefaultStager(
                StagingOptions(
                    use_pinned_memory=False,
                    use_shared_memory=False,
                    use_async_staging=False,
                    use_non_blocking_copy=False,
                )
            )

    def _options(self, path: Path) -> dict[str, Any]:
        if not self._tuned:
            return {"checkpoint_id": path}
        return {
            "storage_writer": dcp.FileSystemWriter(path, thread_count=2),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
        }

    def save(self, state: State, path: Path) -> None:
        dcp.save(state.tensors, **self._options(path))

    def load(self, state: State, path: Path) -> None:
        dcp.load(state.tensors, checkpoint_id=path)

    def save_async(self, state: State, path: Path) -> Wait:
        future = dcp.async_save(state.tensors, async_stager=self._stager, **self._options(path))
        return lambda: future.result()


class TorchCheckpointing(Library):
    """PyTorch's newer library. It has no sync, so one is added. Its resharding needs a GPU."""

    family = name = "torch_checkpointing"
    reshards = False

    def __init__(self) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config.with_sync_save()
        # Its direct writes are not aligned, and ext4 refuses them.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self._manager = config.build()

    def save(self, state: State, path: Path) -> None:
        self._manager.save(str(path), {"state": state.tensors})
        dist.barrier()  # One rank renames the folder.
        sync(*path.iterdir(), path)

    def load(self, state: State, path: Path) -> None:
        self._manager.load(str(path), into={"state": state.tensors})


class Safetensors(Library):
    """One file a rank. It knows nothing of sharding, and has no checksum."""

    family = name = "safetensors"
    reshards = False

    def save(self, state: State, path: Path) -> None:
        safetensors.torch.save_file(state.shards, own_file(path))
        sync(own_file(path), path)

    def load(self, state: State, path: Path) -> None:
        with torch.no_grad():
            for name, shard in safetensors.torch.load_file(own_file(path)).items():
                state.shards[name].copy_(shard)
