"""Prints the peak memory of ckpt-convert for a large model in each format.

Run it as `python benchmarks/conversion_memory.py FOLDER [GIB [MEMORY_MIB]]`, with ckpt-convert on
the path. FOLDER needs room for twice GIB (10). The weights are zeros, and the files of DeepSpeed
and Megatron are laid out here, since neither could hold such a model on a small machine.
"""

from __future__ import annotations

import argparse
import json
import math
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from compare.conversion import peak_of_ckpt_convert

RANKS = 8


class Llama:
    def __init__(self, gib: float) -> None:
        hidden = self.hidden = 2048 if gib >= 1 else 64
        self.layers = max(round(gib * 2**30 / (4 * 16 * hidden**2)), 1)
        layer = {f"self_attn.{x}_proj": [hidden, hidden] for x in "qkvo"}
        layer |= {f"mlp.{x}_proj": [4 * hidden, hidden] for x in ("gate", "up")}
        layer |= {"mlp.down_proj": [hidden, 4 * hidden]}
        layer |= {f"{x}_layernorm": [hidden] for x in ("input", "post_attention")}
        self.shapes = {"model.embed_tokens.weight": [hidden, hidden], "model.norm.weight": [hidden]}
        for number in range(self.layers):
            self.shapes |= {f"model.layers.{number}.{x}.weight": dims for x, dims in layer.items()}

    def write_safetensors(self, folder: Path) -> None:
        header, end = {}, 0
        for name, shape in self.shapes.items():
            start, end = end, end + 4 * math.prod(shape)
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
        sizes = {"hidden_size": self.hidden, "intermediate_size": 4 * self.hidden}
        sizes |= {"vocab_size": self.hidden, "num_hidden_layers": self.layers}
        config = {"model_type": "llama", "num_attention_heads": 8, "tie_word_embeddings": True}
        (folder / "config.json").write_text(json.dumps(config | sizes))

    def write_zero_3(self, folder: Path) -> None:
        share = sum(math.prod(shape) for shape in self.shapes.values()) // RANKS
        module = {name: torch.empty(0) for name in self.shapes}
        for rank in range(RANKS):
            start = f"{folder}/zero_pp_rank_{rank}_mp_rank_00"
            torch.save(
                {"module": module, "param_shapes": [self.shapes]}, f"{start}_model_states.pt"
            )
            state = {"partition_count": RANKS, "fp32_flat_groups": [torch.zeros(share)]}
            torch.save({"optimizer_state_dict": state}, f"{start}_optim_states.pt")

    def write_verl(self, folder: Path) -> None:
        for rank in range(RANKS):
            dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
            mesh = init_device_mesh("cpu", (RANKS,))
            state = {
                name: DTensor.from_local(torch.zeros(rows // RANKS, *rest), mesh, [Shard(0)])
                for name, (rows, *rest) in self.shapes.items()
            }
            torch.save(state, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
            dist.destroy_process_group()

    def write_megatron(self, folder: Path) -> None:
        hidden, part = self.hidden, self.hidden // RANKS
        layer = {"self_attention.linear_qkv": [3 * part, hidden]}
        layer |= {"self_attention.linear_proj": [hidden, part]}
        layer |= {"mlp.linear_fc1": [8 * part, hidden], "mlp.linear_fc2": [hidden, 4 * part]}
        model = {
            f"decoder.layers.{number}.{name}.weight": torch.zeros(shape)
            for number in range(self.layers)
            for name, shape in layer.items()
        }
        state = {"args": argparse.Namespace(tensor_model_parallel_size=RANKS), "model": model}
        for rank in range(RANKS):
            (folder / f"mp_rank_{rank:02}").mkdir()
            torch.save(state, folder / f"mp_rank_{rank:02}/model_optim_rng.pt")


def measure(top: Path, model: Llama, memory: int) -> None:
    def convert(title: str, source: str, target: str, *options: object) -> None:
        peak = peak_of_ckpt_convert(top / source, top / target, f"--memory={memory}MiB", *options)
        size = sum(file.stat().st_size for file in (top / target).iterdir()) / 2**30
        print(f"{title:40}{size:6.2f} GiB{peak:8.1f} MiB at the peak", flush=True)

    def remove(*names: str) -> None:
        for name in names:
            shutil.rmtree(top / name)

    export = ("--to", "safetensors")
    writers: dict[str, Callable[[Path], None]] = {
        "ZeRO-3": model.write_zero_3,
        "verl": model.write_verl,
        "Megatron's torch": model.write_megatron,
    }
    for title, write in writers.items():
        (top / "a").mkdir()
        write(top / "a")
        convert(f"{title} to safetensors", "a", "b", *export)
        remove("a", "b")
    (top / "hub").mkdir()
    model.write_safetensors(top / "hub")
    convert("Hugging Face to Megatron's DCP", "hub", "a", "--map=hf-to-megatron", "--to=dcp")
    convert("Megatron's DCP to Hugging Face", "a", "b", "--map=megatron-to-hf", *export)
    remove("a")
    convert("The mean of two, to Shardkeep", "hub", "a", "--average", top / "b")


if __name__ == "__main__":
    gib, memory = [*sys.argv[2:], *["10", "64"][len(sys.argv) - 2 :]]
    print(f"With --memory {memory}MiB:")
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        measure(Path(name), Llama(float(gib)), int(memory))
