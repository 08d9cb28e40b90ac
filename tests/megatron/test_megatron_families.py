"""Each family of ckpt-convert's maps, judged by the logits of transformers and of Megatron."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers
from custom_layers import FLAGS, allow_latent_attention, customize
from logits import WORDS, logits_of_megatron, logits_of_transformers, make_hub_model
from megatron_on_cpu import make_trainer
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from tools import convert, entries, inspect
from torch.distributed.checkpoint import CheckpointException

import shardkeep.megatron

TO_MEGATRON = ["--map", "hf-to-megatron"]
TO_HUB = ["--to", "safetensors", "--map", "megatron-to-hf"]


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **more}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SIGMOID = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 12}
SIGMOID |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
LATENT = SIGMOID | {"num_key_value_heads": 4, "kv_lora_rank": 12, "v_head_dim": 6}
LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "n_group": 4, "topk_group": 2}
LATENT["rms_norm_eps"] = 1e-6
MODELS = {
    "llama": {"attention_bias": True, "max_position_embeddings": 16384}
    | rope("llama3", factor=32.0, rope_theta=5e5, **LLAMA3),
    "llama-mlp-bias": {"mlp_bias": True, "tie_word_embeddings": True} | rope("linear", factor=2.0),
    "mistral": {"sliding_window": 3},
    "mixtral": {"num_local_experts": 4},
    "qwen2": WINDOW | rope("yarn", **YARN),
    "qwen3": {"attention_bias": True, "head_dim": 6},
    "qwen2_moe": EXPERTS | WINDOW | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [2]},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "attention_bias": True},
    "smollm3": {"no_rope_layer_interval": 3},
    "phi3": {"sliding_window": 5} | rope("default", partial_rotary_factor=0.5),
    "glm4_moe": SIGMOID | {"attention_bias": True, "use_qk_norm": True, "head_dim": 12},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 16}
    | rope("yarn", mscale=1.0, mscale_all_dim=0.7, **YARN),
    "deepseek_v3-stacked": LATENT | {"q_lora_rank": 16, "first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    | {"sliding_window": 3, "swiglu_limit": 1.5}
    | rope("yarn", truncate=False, beta_fast=2.0, **YARN),
}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 3}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"] * 2
CUSTOM_MODELS = {"olmo2": rope("default"), "gemma2": GEMMA, "gemma3_text": GEMMA}


def to_megatron(hub, run, *more):
    """Returns the flags that start a job from it."""
    said = convert(hub, run / "release", *TO_MEGATRON, *more).stderr
    (run / "latest_checkpointed_iteration.txt").write_text("release")
    further = said.partition("restores all but these: ")[2].partition("\n")[0]
    flags = f"--vocab-size 120 --use-checkpoint-args --load {run}"
    return " ".join([*shlex.split(further), flags, "--dist-ckpt-strictness log_unexpected"])


def start_without_the_hook_and_save(flags, run):
    from megatron.training import checkpointing

    allow_latent_attention()
    model, optimizer, scheduler = make_trainer(
        f"{flags} --save {run} --save-interval 1 --no-save-optim"
    )
    logits = logits_of_megatron(model)
    shardkeep.megatron.install()
    checkpointing.save_checkpoint(1, model, optimizer, scheduler, 0)
    return logits


def assert_comes_back(hub, run, tmp_path):
    convert(run, tmp_path / "back", *TO_HUB)
    assert inspect("diff", hub, tmp_path / "back").stdout == "identical\n"


@pytest.mark.parametrize("name", MODELS)
def test_megatron_computes_the_same_by_the_saved_arguments_and_they_lead_back(tmp_path, name):
    family, hub = name.partition("-")[0], tmp_path / "hub"
    model = make_hub_model(hub, family, **MODELS[name])
    expected = logits_of_transformers(hub)
    flags = to_megatron(hub, tmp_path / "run", "--to", "dcp", "--tp", 2, "--pp", 2)
    [found] = on_ranks(1, start_without_the_hook_and_save, flags, tmp_path / "saved")
    np.testing.assert_allclose(found[..., :120], expected, atol=2e-4)
    assert_comes_back(hub, tmp_path / "run", tmp_path)

    # What Megatron itself saved has no config.json, and only Phi-3 cannot be told from Llama.
    (tmp_path / "type.json").write_text(
        json.dumps({"model_type": family} if name == "phi3" else {})
    )
    convert(tmp_path / "saved", tmp_path / "made", *TO_HUB, "--config", tmp_path / "type.json")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "made").model_type == family
    np.testing.assert_allclose(logits_of_transformers(tmp_path / "made"), expected, atol=1e-6)
    convert(tmp_path / "saved", tmp_path / "given", *TO_HUB, "--config", hub / "config.json")
    assert inspect("diff", hub, tmp_path / "given").stdout == "identical\n"

    model.save_pretrained(tmp_path / "in-memory", save_original_format=False)
    convert(tmp_path / "in-memory", tmp_path / "fused", *TO_MEGATRON, "--to", "dcp")
    assert inspect("diff", tmp_path / "run", tmp_path / "fused").stdout == "identical\n"


def run_with_custom_layers(family, folder):
    from megatron.core.utils import unwrap_model
    from megatron.training import checkpointing

    shardkeep.megatron.install()
    chunks = make_trainer(f"{FLAGS[family]} --save {folder}-trained --save-interval 1")[0]
    [model] = unwrap_model(chunks)
    customize(model, family)
    state = shardkeep.megatron.load(model.sharded_state_dict(), folder, strict="raise_all")
    model.load_state_dict(state, strict=False)
    checkpointing.save_checkpoint(1, chunks, None, None, 0)
    return logits_of_megatron([model])


@pytest.mark.parametrize("family", CUSTOM_MODELS)
def test_a_model_that_needs_custom_layers_computes_the_same_with_them(tmp_path, family):
    hub, run = tmp_path / "hub", tmp_path / "run"
    make_hub_model(hub, family, **CUSTOM_MODELS[family])
    assert "needs layers of its own" in convert(hub, run, *TO_MEGATRON).stderr
    [found] = on_ranks(1, run_with_custom_layers, family, run)
    np.testing.assert_allclose(found[..., :120], logits_of_transformers(hub), atol=2e-4)
    assert_comes_back(hub, run, tmp_path)
    convert(f"{run}-trained", tmp_path / "trained", *TO_HUB, "--config", hub / "config.json")
    assert inspect("diff", hub, tmp_path / "trained").stdout == "identical\n"


def refusal_of_stock_layers(flags):
    from megatron.core.dist_checkpointing.core import CheckpointingException

    with pytest.raises((CheckpointingException, CheckpointException)) as refused:
        make_trainer(flags)
    return str(refused.value)


def test_megatrons_own_layers_do_not_start_from_such_a_model(tmp_path):
    make_hub_model(tmp_path / "hub", "olmo2")
    flags = to_megatron(tmp_path / "hub", tmp_path / "run", "--to", "dcp")
    [said] = on_ranks(1, refusal_of_stock_layers, flags)
    assert "shape mismatch" in said


@pytest.mark.parametrize("kind", ["AutoModelForSequenceClassification", "AutoModel"])
def test_a_reward_model_and_one_with_no_head_or_prefix_go_both_ways(tmp_path, kind):
    hub = tmp_path / "hub"
    model = make_hub_model(hub, "qwen2", getattr(transformers, kind), num_labels=1)
    flags = to_megatron(hub, tmp_path / "run", "--to", "dcp")
    [found] = on_ranks(1, start_without_the_hook_and_save, flags, tmp_path / "saved")
    with torch.no_grad():
        states = model.base_model(WORDS).last_hidden_state
        head = model.score if kind != "AutoModel" else model.embed_tokens
        expected = (states @ head.weight.T).numpy()
    np.testing.assert_allclose(found[..., : len(head.weight)], expected, atol=2e-4)
    assert_comes_back(hub, tmp_path / "run", tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("phi3", rope("longrope"), "only the rope_types"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act is not silu"),
        ("llama", rope("llama3", factor=8, **LLAMA3 | {"low_freq_factor": 2}), "factors 1 and 4"),
        ("qwen2", rope("yarn", attention_factor=2, **YARN), "no attention_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"q_lora_rank": None}, "a further norm before the queries"),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, "an epsilon of 1e-6"),
        ("deepseek_v3", {"topk_group": 1}, "ranks a group by 2 experts"),
        ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("glm4_moe", {"num_hidden_layers": 3}, "--exclude 'model.layers.3.*'"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("qwen3", {"attention_bias": False}, "no place for it"),
    ],
)
def test_a_model_that_megatron_would_compute_otherwise_is_refused(tmp_path, name, change, words):
    config = tmp_path / "hub/config.json"
    make_hub_model(config.parent, name, **MODELS[name])
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert words in convert(config.parent, tmp_path / "run", *TO_MEGATRON, status=1).stderr


def test_a_bias_that_only_megatron_has_is_dropped_only_while_it_is_zero(tmp_path):
    make_hub_model(tmp_path / "hub", "qwen3", **MODELS["qwen3"])
    convert(tmp_path / "hub", tmp_path / "run", *TO_MEGATRON, "--to", "safetensors")
    tensors = load_file(tmp_path / "run/model.safetensors")
    tensors["decoder.layers.mlp.linear_fc2.bias"][-1, -1] = 1e-9
    save_file(tensors, tmp_path / "run/model.safetensors")
    said = convert(tmp_path / "run", tmp_path / "back", *TO_HUB, status=1).stderr
    assert "'decoder.layers.mlp.linear_fc2.bias': it is not zero" in said


def assert_dequantized(tmp_path, stored, plain, quantization):
    """`stored` must give what `plain` gives, but only on request."""
    hub, run = tmp_path / "hub", tmp_path / "run"
    save_file(plain, hub / "model.safetensors")
    convert(hub, tmp_path / "expected", *TO_MEGATRON)
    save_file(stored, hub / "model.safetensors")
    config = json.loads((hub / "config.json").read_text())
    (hub / "config.json").write_text(json.dumps({"quantization_config": quantization} | config))
    assert "--dequantize" in convert(hub, run, *TO_MEGATRON, status=1).stderr
    convert(hub, run, *TO_MEGATRON, "--dequantize", "--tp", 2, "--memory", "8MiB")
    assert inspect("diff", tmp_path / "expected", run).stdout == "identical\n"
    assert json.loads((run / "config.json").read_text()) == config


def test_block_scaled_fp8_is_dequantized_on_request(tmp_path):
    sizes = {"hidden_size": 600, "intermediate_size": 1000, "num_hidden_layers": 2}
    make_hub_model(tmp_path / "hub", "deepseek_v3", **MODELS["deepseek_v3"] | sizes)
    plain = load_file(tmp_path / "hub/model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        rows, columns = plain[name].shape
        stored[name] = (plain[name] * 100).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = torch.rand(-(-rows // 16), -(-columns // 128))
        by_element = scales.repeat_interleave(16, 0).repeat_interleave(128, 1)
        plain[name] = stored[name].float() * by_element[:rows, :columns]
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 128]}
    assert_dequantized(tmp_path, stored, plain, quantization)


def test_mxfp4_is_dequantized_on_request_as_transformers_does_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 608, "intermediate_size": 480, "num_hidden_layers": 1}
    model = make_hub_model(tmp_path / "hub", "gpt_oss", **MODELS["gpt_oss"] | sizes)
    plain = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    assert_dequantized(tmp_path, stored, plain, {"quant_method": "mxfp4"})

    # These experts are larger than a block of the conversion, which then starts between two parts.
    fc1 = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    mixed = plain["model.layers.0.mlp.experts.gate_up_proj"].mT
    assert fc1 in entries(tmp_path / "run")
    expected = torch.cat([mixed[:, 0::2], mixed[:, 1::2]], dim=1)
    assert torch.equal(shardkeep.read(tmp_path / "run")[fc1][0], expected)
    save_file(plain, tmp_path / "hub/model.safetensors")
    assert_comes_back(tmp_path / "hub", tmp_path / "run", tmp_path)


def start_with_the_hook(run, flags=""):
    from megatron.training import checkpointing

    shardkeep.megatron.install()
    allow_latent_attention()
    flags += f" --vocab-size 120 --load {run} --save {run} --save-interval 1"
    model = make_trainer(f"{flags} --no-load-optim --no-save-optim")[0]
    checkpointing.save_checkpoint(1, model, None, None, 0)
    return logits_of_megatron(model)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gpt_oss"])
def test_with_the_hook_a_job_needs_no_further_flags_nor_does_its_restart(tmp_path, family):
    make_hub_model(tmp_path / "hub", family, **MODELS[family])
    to_megatron(tmp_path / "hub", tmp_path / "run")
    expected = logits_of_transformers(tmp_path / "hub")
    for _ in ["from the map", "from its own step"]:
        [found] = on_ranks(1, start_with_the_hook, tmp_path / "run", "--use-checkpoint-args")
        np.testing.assert_allclose(found[..., :120], expected, atol=2e-4)


def test_stacked_layers_allow_no_list_for_their_experts(tmp_path):
    make_hub_model(tmp_path / "hub", "mixtral", **MODELS["mixtral"])
    convert(tmp_path / "hub", tmp_path / "run", *TO_MEGATRON)
    [common] = shardkeep.read(tmp_path / "run")["common_state/shard_0_1"]
    assert common["args"].state["allowed_arguments"]["moe_layer_freq"] == [1, None]
