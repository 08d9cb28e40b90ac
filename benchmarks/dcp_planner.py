"""Runs the coordinator of PyTorch DCP on the layout that `bench-scale describe` prints.

It does what rank 0 does in a first save, with no network and no tensor data, and prints one line
of JSON. The other ranks' plans are made and pickled beforehand, and not counted.
"""

import json
import pickle
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import WriteResult


def local_plan(line: str) -> SavePlan:
    items = []
    for key, shape, offset, extent in json.loads(line):
        chunk = ChunkStorageMetadata(torch.Size(offset), torch.Size(extent))
        data = TensorWriteData(chunk, TensorProperties(torch.float32), torch.Size(shape))
        items.append(WriteItem(MetadataIndex(key, offset), WriteItemType.SHARD, tensor_data=data))
    return SavePlan(items, planner_data={item.index.fqn: (item.index.fqn,) for item in items})


def results_of(plan: SavePlan, rank: int) -> list[WriteResult]:
    results = []
    name = f"__{rank}_0.distcp"
    offset = 0
    for item in plan.items:
        length = 4 * item.tensor_data.chunk.sizes.numel()
        results.append(WriteResult(item.index, length, _StorageInfo(name, offset, length)))
        offset += length
    return results


def resident_bytes(figure: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(figure))


def measure(gathered: list[bytes], folder: Path) -> dict[str, object]:
    planner = DefaultSavePlanner()
    planner.set_up_planner({}, is_coordinator=True)
    writer = FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")

    start = time.process_time()
    plans = [pickle.loads(plan) for plan in gathered]
    received = time.process_time()
    plans, metadata = planner.create_global_plan(plans)
    plans = writer.prepare_global_plan(plans)
    planned = time.process_time()
    scattered = [pickle.dumps(plan) for plan in plans]
    end = time.process_time()
    memory = resident_bytes("VmHWM") - before
    del scattered

    writer.finish(metadata, [results_of(plan, rank) for rank, plan in enumerate(plans)])
    return {
        "workload": "fsdp",
        "call": "dcp",
        "ranks": len(gathered),
        "version": torch.__version__,
        "plan_seconds": end - start,
        "seconds_without_pickling": planned - received,
        "memory": {"most": memory},
        "index_bytes": (folder / ".metadata").stat().st_size,
    }


def main() -> None:
    gathered = [pickle.dumps(local_plan(line)) for line in sys.stdin]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(gathered, Path(folder))))


if __name__ == "__main__":
    main()
