"""One of two ranks under tests/scale/two-hosts. Rank 0 has the store, as without torchrun."""

import os
import sys

import pytest
import torch.distributed as dist

import shardkeep

rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = f"veth{rank + 1}"
dist.init_process_group("gloo", "tcp://10.0.0.1:29500", rank=rank, world_size=2)

os.environ["GLOO_SOCKET_IFNAME"] = "eth7"
with pytest.raises(shardkeep.Error, match=r"GLOO_SOCKET_IFNAME is 'eth7'.*lo, veth"):
    shardkeep.Checkpointer()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with pytest.raises(shardkeep.Error, match=r"address 127\.0\.0\.1.*Set GLOO_SOCKET_IFNAME"):
    shardkeep.Checkpointer()

del os.environ["GLOO_SOCKET_IFNAME"]
shardkeep.Checkpointer().save({"n": 1}, f"{sys.argv[1]}/unset")
os.environ["NCCL_SOCKET_IFNAME"] = "veth"
shardkeep.save({"n": 1}, f"{sys.argv[1]}/nccl")

dist.barrier()
if rank == 0:
    os._exit(0)
with pytest.raises(shardkeep.Error, match="rank 0 has died"):
    shardkeep.save({"n": 1}, f"{sys.argv[1]}/last")
os._exit(0)
