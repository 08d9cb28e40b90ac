"""Exports models, and loads their folders. What `save_pretrained` writes is the reference."""

import copy
import importlib
import json

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from ranks import describe, on_ranks, preload, refusal
from tools import convert
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from transformers import conversion_mapping
from transformers import core_model_loading as ops

import shardkeep

preload("peft", "transformers.models.mixtral.modeling_mixtral")

SIZES = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 10, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}

OWN_CODE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.fc = torch.nn.Linear(2, 2)
        self.post_init()

def make():
    OwnConfig.register_for_auto_class()
    OwnModel.register_for_auto_class("AutoModel")
    return OwnModel(OwnConfig())
"""


def llama(seed=0, **more):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | more))


def mixtral(seed=0):
    torch.manual_seed(seed)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=3))


def qwen(seed=0):
    torch.manual_seed(seed)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **experts))


def llava(seed=0):
    torch.manual_seed(seed)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision), text_config=llama().config
    )
    return transformers.LlavaForConditionalGeneration(config)


def lora(**more):
    options = {"r": 3, "target_modules": ["q_proj"], "init_lora_weights": False} | more
    return peft.get_peft_model(llama(), peft.LoraConfig(**options))


def weights_in(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(file)
    assert tensors
    return describe(tensors)


def contents_of(folder):
    """Sorted, since PEFT writes a set in any order."""
    texts = {
        file.name: sorted(file.read_text().replace(",", "").split())
        for file in folder.glob("*config.json")
    }
    return weights_in(folder), texts


def same(first, second):
    return describe(first.state_dict()) == describe(second.state_dict())


@pytest.mark.parametrize("make", [llama, mixtral, qwen, llava])
def test_a_model_goes_to_and_from_the_folder_that_transformers_writes(make, tmp_path):
    model, fresh = make(), make(1)
    shardkeep.export(model, tmp_path / "live")
    shardkeep.save({"model": model, "step": 3}, tmp_path / "step")
    model.save_pretrained(tmp_path / "theirs")
    shardkeep.export(tmp_path / "step", tmp_path / "stored", config=tmp_path / "theirs")
    shardkeep.export(tmp_path / "theirs", tmp_path / "again")
    for name in ("live", "stored", "again"):
        assert contents_of(tmp_path / name) == contents_of(tmp_path / "theirs"), name
    assert {file.name for file in (tmp_path / "live").iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert shardkeep.load(fresh, tmp_path / "theirs").unused == []
    assert same(fresh, model)


def test_tied_weights_are_written_once_and_untied_ones_stay_apart(tmp_path):
    model = llama(tie_word_embeddings=True)
    shardkeep.export(model, tmp_path / "tied", dtype=torch.bfloat16, max_file_bytes=2000)
    index = json.loads((tmp_path / "tied/model.safetensors.index.json").read_text())
    assert "lm_head.weight" not in index["weight_map"]
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tied")
    assert same(opened, copy.deepcopy(model).bfloat16())

    model.lm_head.weight = nn.Parameter(torch.randn(33, 16))
    shardkeep.export(model, tmp_path / "tied", overwrite=True)
    assert same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tied"), model)


def test_the_model_is_found_in_a_run_and_checked_against_its_configuration(tmp_path):
    model, average, out = qwen(), qwen(1), tmp_path / "out"
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(4)[None]).logits.sum().backward()
    optimizer.step()
    manager = shardkeep.Manager(tmp_path / "run")
    manager.save_async(1, {"trainer": {"net": model}, "optimizer": optimizer})
    shardkeep.export(tmp_path / "run", tmp_path / "found", config=model.config)
    assert same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "found"), model)

    def refused(code, **options):
        return refusal(code, shardkeep.export, tmp_path / "run", out, **options)

    assert "has an optimizer" in refused("INVALID_ARGUMENT")
    assert "key is 'trainer.net'" in refused("MISMATCH", key="trainer.nett")
    other = copy.deepcopy(model.config)
    other.vocab_size = 34
    assert "[34, 16], which is stored as [33, 16]" in refused("MISMATCH", config=other)
    assert "gate_proj.weight' of shape" in refused("MISMATCH", config=llama().config)
    assert "no configuration at" in refused("NOT_FOUND", config=tmp_path / "absent")
    assert "dtype is torch.int8" in refused("INVALID_ARGUMENT", dtype=torch.int8)
    manager.save(2, {"model": model, "ema": average})
    assert "at 'ema' and 'model'" in refused("INVALID_ARGUMENT", config=model.config)
    assert not out.exists()
    shardkeep.export(tmp_path / "run", out, config=model.config, key="ema")
    assert same(transformers.AutoModelForCausalLM.from_pretrained(out), average)


def test_only_the_model_in_a_folder_is_replaced(tmp_path):
    shardkeep.save({"step": 1}, tmp_path / "checkpoint-1")
    assert "not empty" in refusal("ALREADY_EXISTS", shardkeep.export, llama(), tmp_path)
    shardkeep.save({"left": "by a crash"}, tmp_path / "draft-checkpoint")
    shardkeep.export(llama(), tmp_path, overwrite=True)
    before = contents_of(tmp_path), set(tmp_path.iterdir())
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"checkpoint-1"}

    huge = llama(1)
    huge.lm_head.weight.data[0, 0] = 1e30
    for folder in (tmp_path, tmp_path / "new"):
        refusal("MISMATCH", shardkeep.export, huge, folder, overwrite=True, dtype="float16")
    assert (contents_of(tmp_path), set(tmp_path.iterdir())) == before


def test_any_module_or_dict_is_written_under_its_own_names(tmp_path):
    inner = nn.Linear(2, 3)
    flat = {f"net.{name}": tensor for name, tensor in inner.state_dict().items()}
    for source in (nn.ModuleDict({"net": inner}), {"net": inner, "step": 1}, flat):
        shardkeep.export(source, tmp_path, key="net", overwrite=True)
        assert weights_in(tmp_path) == describe(dict(inner.state_dict()))
    assert "is given a int" in refusal("INVALID_ARGUMENT", shardkeep.export, 3, tmp_path)


CONVERSIONS = {
    "transposed": [
        ops.WeightConverter("mlp.out.weight", "mlp.down_proj.weight", [ops.Transpose(0, 1)])
    ],
    "fused on disk": [
        ops.WeightConverter(
            "mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [ops.Chunk(0)]
        )
    ],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_other_conversions_are_followed_both_ways(name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: CONVERSIONS[name]
    )
    sizes = {
        "hidden_size": 400,
        "intermediate_size": 700,
        "num_hidden_layers": 1,
    }  # Several blocks.
    model, fresh = llama(**sizes), llama(1, **sizes)
    model.save_pretrained(tmp_path / "theirs")
    assert shardkeep.inspect(tmp_path / "theirs").tensors.keys() != model.state_dict().keys()
    shardkeep.export(model, tmp_path / "ours")
    assert weights_in(tmp_path / "ours") == weights_in(tmp_path / "theirs")
    shardkeep.load(fresh, tmp_path / "theirs")
    assert same(fresh, model)


def test_a_conversion_that_reshapes_is_refused(tmp_path, monkeypatch):
    mixed = [ops.WeightConverter("mlp.mixed.weight", "mlp.up_proj.weight", [ops.Interleave(0)])]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: mixed)
    assert "use save_pretrained" in refusal(
        "UNSUPPORTED", shardkeep.export, llama(), tmp_path / "x"
    )
    assert not (tmp_path / "x").exists()


def test_an_expert_that_a_folder_lacks_is_an_error(tmp_path):
    qwen().save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "lacking.safetensors")
    fresh = qwen(1)
    message = refusal("MISMATCH", shardkeep.load, fresh, tmp_path / "lacking.safetensors")
    assert "'model.layers.1.mlp.experts.2.up_proj.weight' is not stored" in message
    assert same(fresh, qwen(1))


@pytest.mark.parametrize("make", [mixtral, qwen])
def test_fused_experts_are_mapped_to_megatron_as_separate_ones_are(make, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "separate")
    shardkeep.save(model, tmp_path / "fused")
    options = ["--map", "hf-to-megatron", "--config", tmp_path / "separate/config.json"]
    for name in ("separate", "fused"):
        convert(tmp_path / name, tmp_path / f"{name}-mapped", *options)
    fused, separate = (
        shardkeep.read(tmp_path / f"{name}-mapped") for name in ("fused", "separate")
    )
    assert describe(fused) == describe(separate)


@pytest.mark.parametrize("more", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_an_adapter_is_written_as_peft_writes_it(more, tmp_path):
    model = lora(**more)
    shardkeep.export(model, tmp_path / "live")
    shardkeep.save({"model": model}, tmp_path / "step")
    shardkeep.export(tmp_path / "step", tmp_path / "stored", config=tmp_path / "live")
    model.save_pretrained(tmp_path / "theirs")
    for name in ("live", "stored"):
        assert contents_of(tmp_path / name) == contents_of(tmp_path / "theirs"), name
    assert same(peft.PeftModel.from_pretrained(llama(), tmp_path / "live"), model)


def test_embeddings_that_were_resized_go_with_an_adapter(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(40)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "theirs")
    shardkeep.save({"model": model}, tmp_path / "step")
    shardkeep.export(model, tmp_path / "live")
    shardkeep.export(tmp_path / "step", tmp_path / "stored", config=tmp_path / "theirs")
    shardkeep.export(tmp_path / "theirs", tmp_path / "again")
    for name in ("live", "stored", "again"):
        assert weights_in(tmp_path / name) == weights_in(tmp_path / "theirs"), name


def test_a_model_with_code_of_its_own_takes_that_along(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("own_model").make()
    shardkeep.export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert contents_of(tmp_path / "ours") == contents_of(tmp_path / "theirs")
    assert (tmp_path / "ours/own_model.py").read_text() == OWN_CODE


def test_an_adapter_within_a_model_of_transformers_is_written_alone(tmp_path):
    model = llama()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    shardkeep.export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert weights_in(tmp_path / "ours") == weights_in(tmp_path / "theirs")


def test_what_only_its_own_library_can_write_is_refused(tmp_path):
    two, quantized = lora(), llama()
    two.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"]))
    quantized.config.quantization_config = {"quant_method": "fp8"}
    for model in (two, quantized):
        assert "use save_pretrained" in refusal("UNSUPPORTED", shardkeep.export, model, tmp_path)
    shardkeep.save(lora(bias="all"), tmp_path / "step")
    config = peft.LoraConfig(bias="all")
    refusal("UNSUPPORTED", shardkeep.export, tmp_path / "step", tmp_path / "out", config=config)


def sharded(model, axis=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(
        model, mesh=mesh, shard_placement_fn=lambda p: Shard(axis if p.ndim == 3 else 0)
    )


def export_on_ranks(folder):
    for axis in (0, 1):  # By experts, and across the joint of their two halves.
        model = sharded(mixtral(1), axis)
        shardkeep.load(model, folder / "theirs")
        shardkeep.export(model, folder / f"axis-{axis}", max_file_bytes=5000)
    shardkeep.export(nn.parallel.DistributedDataParallel(mixtral()), folder / "replicated")
    outer = FullyShardedDataParallel(nn.Sequential(mixtral()), device_id=torch.device("cpu"))
    shardkeep.export(outer, folder / "flattened", key="0")
    stage = mixtral()
    stage.model.layers = nn.ModuleDict({str(i): stage.model.layers[i] for i in [dist.get_rank()]})
    shardkeep.export(stage, folder / "pipeline")
    shardkeep.export(sharded(lora(modules_to_save=["lm_head"])), folder / "adapter")
    dtype = "int8" if dist.get_rank() else None
    return refusal("INVALID_ARGUMENT", shardkeep.export, model, folder / "bad", dtype=dtype)


def test_sharded_models_go_both_ways(tmp_path):
    mixtral().save_pretrained(tmp_path / "theirs")
    lora(modules_to_save=["lm_head"]).save_pretrained(tmp_path / "their-adapter")
    first, second = on_ranks(2, export_on_ranks, tmp_path)
    assert first == second
    for name in ("axis-0", "axis-1", "replicated", "flattened", "pipeline"):
        assert contents_of(tmp_path / name) == contents_of(tmp_path / "theirs"), name
    assert contents_of(tmp_path / "adapter") == contents_of(tmp_path / "their-adapter")
