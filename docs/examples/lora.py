"""Loads a PEFT LoRA adapter into a model that FSDP2 has sharded, and exports it again.

torchrun --nproc-per-node 2 lora.py MODEL_FOLDER ADAPTER_FOLDER NEW_ADAPTER_FOLDER
"""

import os
import sys

import torch
from peft import PeftConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import shardkeep


def adapter_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's own shards, under the names that an adapter's file has.

    `get_peft_model_state_dict` will not do: under FSDP2 it returns gathered copies, and to load
    into those leaves the model as it was.
    """
    return {
        name.replace(".modules_to_save", "").replace(".default", ""): tensor
        for name, tensor in model.state_dict().items()
        if "default" in name.split(".")
    }


def main(model_folder: str, adapter_folder: str, new_folder: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    model = get_peft_model(base, PeftConfig.from_pretrained(adapter_folder)).eval()
    fully_shard(model, mesh=mesh)

    report = shardkeep.load(adapter_of(model), adapter_folder)  # Each rank reads just its shards.
    if report.unused:
        sys.exit(f"the adapter has tensors that the model lacks: {report.unused}")

    with torch.no_grad():
        logits = model(torch.arange(8, device=device)[None]).logits
    sums = shardkeep.gather(logits.double().sum())
    if sums is not None:
        print("sum of the logits on each rank:", *sums.tolist())

    shardkeep.export(model, new_folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
