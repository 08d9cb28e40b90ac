"""Usage: torchrun --nproc-per-node RANKS fsdp2.py RUN_FOLDER LAST_STEP"""

import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep

folder, last_step = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))

# 1. Build everything as for a new run.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(101, 32), torch.nn.Linear(32, 101))
for module in [*model, model]:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
data = torch.Generator().manual_seed(dist.get_rank())

# 2. Say what to keep.
state = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "data": shardkeep.PerRank(data),
}

# 3. Load the latest step, if there is one.
manager = shardkeep.Manager(folder, keep=2, save_on_signals=[signal.SIGTERM])
restored_step = manager.restore(state, per_rank="own_or_skip") or 0

saving = None
for step in range(restored_step + 1, last_step + 1):
    tokens = torch.randint(101, (64,), generator=data).to(device)
    loss = torch.nn.functional.cross_entropy(model(tokens), (tokens + 1) % 101)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.6f}")

    # 4. Save in the background.
    stopping = manager.save_requested()
    if stopping or step % 5 == 0 or step == last_step:
        saving = manager.save_async(step, state, lazy=True)
    if stopping:
        break

# 5. Wait for the last save.
if saving is not None:
    saving.wait()
dist.destroy_process_group()
