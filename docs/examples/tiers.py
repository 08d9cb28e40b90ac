"""Usage: torchrun --nproc-per-node RANKS tiers.py FOLDER LAST_STEP [STEP_TO_DIE_IN]

Each rank plays a node, with FOLDER/node-RANK as its own disk. On a cluster, every rank would give
the same path, such as /dev/shm/checkpoints.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep

folder, last_step = Path(sys.argv[1]), int(sys.argv[2])
fatal_step = int(sys.argv[3]) if len(sys.argv) > 3 else None
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(101, 32), torch.nn.Linear(32, 101))
fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
state = {"model": model, "optimizer": optimizer}

manager = shardkeep.Manager(folder / "root", local=folder / f"node-{rank}", upload_every=10)
restored_step = manager.restore(state) or 0
if rank == 0 and restored_step:
    print(f"resumed from step {restored_step} on {ranks} nodes")

saving: shardkeep.Saving | None = None
for step in range(restored_step + 1, last_step + 1):
    tokens = torch.randint(101, (48,), generator=torch.Generator().manual_seed(step))
    own = tokens.chunk(ranks)[rank]
    torch.nn.functional.cross_entropy(model(own), (own + 1) % 101).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == fatal_step and rank == ranks - 1 and saving is not None:
        saving.wait()  # A real step takes long enough for the last save to have ended.
        os.kill(os.getpid(), signal.SIGKILL)
    saving = manager.save_async(step, state)

loss = torch.nn.functional.cross_entropy(model(torch.arange(100)), torch.arange(1, 101))
if rank == 0:
    print(f"step {last_step} loss {loss.item():.4f}")
dist.destroy_process_group()  # The last step goes to the root as the process ends.
