"""Megatron's own saves in its torch and fsdp_dtensor formats, against its torch_dist."""

import importlib
import os
import shutil
import types
import unittest.mock

import pytest
import torch
from custom_layers import allow_latent_attention
from megatron_on_cpu import MODEL, check, make_trainer, pattern_for, tensors_of
from ranks import describe, on_ranks
from tools import convert, inspect

import shardkeep

DENSE = f"{MODEL} --bf16"
WITH_BIASES = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --vocab-size 120"
    " --make-vocab-size-divisible-by 8 --position-embedding-type learned_absolute"
)
EXPERTS = (
    f"{MODEL} --num-experts 4 --moe-token-dispatcher-type alltoall"
    " --moe-shared-expert-intermediate-size 16"
)
TP2 = " --tensor-model-parallel-size 2"
PP2 = " --pipeline-model-parallel-size 2"
EP2 = " --expert-model-parallel-size 2"


def bare(model):
    from megatron.core.utils import unwrap_model

    return unwrap_model(model)


@torch.no_grad()
def fill(model):
    for shard in tensors_of(bare(model)):
        shard.data.copy_(pattern_for(shard))


def save_as_torch_dist(model, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    state = {number: chunk.sharded_state_dict() for number, chunk in enumerate(bare(model))}
    dist_checkpointing.save({f"model{number}": part for number, part in state.items()}, str(folder))


def save_by_rank(flags, folder):
    from megatron.training import checkpointing

    allow_latent_attention()
    saving = f" --ckpt-format torch --save {folder}/run --save-interval 1 --no-save-optim"
    model, optimizer, scheduler = make_trainer(flags + saving)
    fill(model)
    checkpointing.save_checkpoint(7, model, optimizer, scheduler, 99)
    save_as_torch_dist(model, folder / "dist")


def contents_of(path):
    found = shardkeep.read(path)
    return {name: describe(item) for name, item in found.items() if "common_state" not in name}


@pytest.mark.parametrize(
    "flags",
    [
        WITH_BIASES + TP2 + PP2 + " --num-layers-per-virtual-pipeline-stage 1",
        EXPERTS + TP2 + EP2,
        EXPERTS + TP2 + PP2 + EP2 + " --expert-tensor-parallel-size 1 --moe-layer-freq [0,1,1,1]"
        " --decoder-first-pipeline-num-layers 1 --multi-latent-attention --q-lora-rank 8"
        " --kv-lora-rank 8 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 4 --qk-layernorm",
    ],
    ids=["tied, virtual stages", "experts", "latent attention, uneven stages"],
)
def test_a_folder_for_each_rank_opens_as_torch_dist_does(tmp_path, flags):
    if "latent" in flags:
        flags = flags.replace(" --group-query-attention --num-query-groups 4", "")
    on_ranks(4, save_by_rank, flags, tmp_path)
    step = tmp_path / "run/iter_0000007"
    assert contents_of(step) == contents_of(tmp_path / "dist")
    assert "--no-load-optim" in inspect("verify", tmp_path / "run").stderr

    last = sorted(step.glob("mp_rank_*"))[-1]
    shutil.rmtree(last)
    assert f"lacks '{last.name}/model_optim_rng.pt'" in inspect("list", step, status=1).stderr


def resume(flags, run):
    from megatron.training import checkpointing

    model, _, _ = make_trainer(flags + " --no-load-optim --no-load-rng")
    checkpointing.load_checkpoint(model, None, None, load_dir=str(run))
    check(bare(model))


def on_the_host(*_):
    return torch.device("cpu")


def save_with_fsdp(flags, folder):
    """Megatron-FSDP names its device in many places, and wants several queues on it."""
    from megatron.training import checkpointing
    from megatron.training.models import dist_utils

    for name in ["mcore_adapter_v1", "src.megatron_fsdp.megatron_fsdp"]:
        module = importlib.import_module(f"megatron.core.distributed.fsdp.{name}")
        module.torch = types.SimpleNamespace(**vars(torch) | {"device": on_the_host})
    mesh = torch.distributed.DeviceMesh
    from_group = mesh.from_group
    mesh.from_group = lambda *groups, **options: from_group(
        *groups, **options | {"device_type": "cpu"}
    )
    read = os.environ.get
    os.environ.get = lambda name, *rest: "8" if "MAX_CONNECTIONS" in name else read(name, *rest)
    wrap = dist_utils._ddp_wrap

    def fill_and_wrap(model, *arguments, **options):
        fill(model)
        save_as_torch_dist(model, folder / "dist")
        return wrap(model, *arguments, **options)

    flags += " --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"
    flags += " --megatron-fsdp-main-grads-dtype fp32"
    flags += f" --ckpt-format fsdp_dtensor --save {folder}/run --save-interval 1"
    with unittest.mock.patch.object(dist_utils, "_ddp_wrap", fill_and_wrap):
        model, optimizer, scheduler = make_trainer(flags)
    checkpointing.save_checkpoint(7, model, optimizer, scheduler, 99)


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("by-rank")
    on_ranks(4, save_by_rank, DENSE + TP2 + PP2, folder)
    return folder


def test_megatron_loads_a_converted_one_in_another_layout(by_rank, tmp_path):
    convert(by_rank / "run", tmp_path / "iter_0000007", "--to", "dcp")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7")
    on_ranks(1, resume, DENSE, tmp_path)


def export(source, folder):
    convert(source, folder, "--to", "safetensors", "--map", "megatron-to-hf", "--dtype", "bf16")
    return folder


OLDER_NAMES = {
    "decoder.final_layernorm": "encoder.final_norm",
    "decoder": "encoder",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "input_layernorm": "input_norm",
    "pre_mlp_layernorm": "post_attention_norm",
}


def test_the_names_from_before_megatron_core_open_alike(by_rank, tmp_path):
    """No release on the index has those models any more, so this renames a newer one's tensors."""
    step = shutil.copytree(by_rank / "run/iter_0000007", tmp_path / "step")
    for file in step.glob("*/model_optim_rng.pt"):
        state, model = torch.load(file, weights_only=False), {}
        for name, tensor in state["model"].items():
            for newer, older in OLDER_NAMES.items():
                name = name.replace(newer, older)
            part, _, rest = name.partition(".")
            model.setdefault(part, {})[rest] = tensor
        model["pooler"] = {"dense.weight": torch.ones(2, 2)}
        state["args"].expert_tensor_parallel_size = 8
        torch.save(state | {"model": {"language_model": model}}, file)
    pooler = {"pooler.dense.weight": describe(torch.ones(2, 2))}
    assert contents_of(step) == contents_of(by_rank / "dist") | pooler


def test_both_formats_map_to_the_same_model(by_rank, tmp_path):
    on_ranks(2, save_with_fsdp, DENSE, tmp_path)
    first, second = (
        export(by_rank / "run", tmp_path / "a"),
        export(tmp_path / "run", tmp_path / "b"),
    )
    assert inspect("diff", first, second).stdout == "identical\n"
    assert (first / "config.json").read_text() == (second / "config.json").read_text()


def test_the_experts_of_fsdp_are_mapped_as_those_of_torch_dist(tmp_path):
    flags = f"{DENSE} --num-experts 4 --moe-token-dispatcher-type alltoall"
    on_ranks(2, save_with_fsdp, flags, tmp_path)
    found = export(tmp_path / "run", tmp_path / "a")
    shutil.copy(found / "config.json", tmp_path / "dist")
    assert inspect("diff", found, export(tmp_path / "dist", tmp_path / "b")).stdout == "identical\n"
