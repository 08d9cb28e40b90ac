"""How long the Trainer and Accelerate stall for a save under FSDP2, with and without the hooks.

torchrun --standalone --nproc-per-node 2 benchmarks/huggingface.py
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

import shardkeep.accelerate
import shardkeep.transformers
import stalls

WIDTH = 1024
LAYER_MIB = 16 * WIDTH * WIDTH * 12 >> 20  # With Adam's two moments.


def trained(arguments: argparse.Namespace) -> Any:
    """A Trainer that has taken one step with a sharded Llama."""
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=16,
        num_hidden_layers=max(1, round(arguments.mib / LAYER_MIB)),
        vocab_size=64,
    )
    args = transformers.TrainingArguments(
        arguments.disk, use_cpu=True, max_steps=1, save_strategy="no", disable_tqdm=True
    )
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 64
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    # Accelerate does this itself only on GPUs.
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    trainer.train()
    return trainer


def compare(
    title: str, arguments: argparse.Namespace, trainer: Any, hook: Any, save: Callable[[Path], None]
) -> None:
    def save_without_hook(folder: Path) -> None:
        hook.uninstall()
        save(folder)

    hook.install()
    stalls.compare(
        title,
        arguments,
        direct=stalls.direct({"model": trainer.model, "optimizer": trainer.optimizer}),
        hook=stalls.Saver(save, hook.wait),
        stock=stalls.Saver(save_without_hook, hook.install),
    )


def main() -> None:
    arguments = stalls.parse_arguments(__doc__)
    transformers.logging.disable_progress_bar()
    trainer = trained(arguments)

    def save_step(folder: Path) -> None:
        trainer.args.output_dir = str(folder)
        trainer._save_checkpoint(trainer.model, None)

    def save_state(folder: Path) -> None:
        trainer.accelerator.save_state(str(folder))

    # The first is the Trainer's default, and the second is Accelerate's.
    for kind in "FULL_STATE_DICT", "SHARDED_STATE_DICT":
        trainer.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=kind
        )
        compare(f"Trainer, {kind}", arguments, trainer, shardkeep.transformers, save_step)
    compare(f"Accelerate, {kind}", arguments, trainer, shardkeep.accelerate, save_state)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
