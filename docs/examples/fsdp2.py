"""Trains a small Llama with FSDP2, and resumes from its latest checkpoint on any number of ranks.

torchrun --nproc-per-node 4 fsdp2.py RUN_FOLDER LAST_STEP
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardkeep


def main(folder: str, last_step: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=101,
            hidden_size=32,
            intermediate_size=88,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
    )
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    data = torch.Generator().manual_seed(dist.get_rank())

    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "data": shardkeep.PerRank(data),
    }
    manager = shardkeep.Manager(folder, keep=2, save_on_signals=[signal.SIGTERM])
    # On another number of ranks, the generators start afresh.
    first_step = (manager.restore(state, per_rank="own_or_skip") or 0) + 1

    saving = None
    for step in range(first_step, last_step + 1):
        tokens = (torch.randint(101, (4, 1), generator=data) + torch.arange(16)).to(device) % 101
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()  # It first waits until a lazy save has captured the tensors.
        optimizer.zero_grad()
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}")

        stopping = manager.save_requested()
        if stopping or step % 5 == 0 or step == last_step:
            if saving is not None:
                saving.wait()  # Raises if that save failed.
            saving = manager.save_async(step, state, lazy=True)
        if stopping:
            break
    if saving is not None:
        saving.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
