"""Each rank loads a PEFT LoRA adapter straight onto its own device, and touches no other.

torchrun --nproc-per-node 2 lora.py MODEL_FOLDER ADAPTER_FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

import shardkeep


def main(model_folder: str, adapter_folder: str) -> None:
    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    dist.init_process_group()
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    model = get_peft_model(base, PeftConfig.from_pretrained(adapter_folder)).to(device).eval()

    # These are the model's own tensors, under the names that the adapter's file has.
    report = shardkeep.load(get_peft_model_state_dict(model), adapter_folder)
    if report.unused:
        sys.exit(f"the adapter has tensors that the model lacks: {report.unused}")

    with torch.no_grad():
        logits = model(torch.arange(8, device=device)[None]).logits
    sums = shardkeep.gather(logits.double().sum())
    if sums is not None:
        print("sum of the logits on each rank:", *sums.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
