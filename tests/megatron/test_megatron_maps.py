"""ckpt-convert's maps, judged by the logits of transformers and of a real GPTModel."""

import argparse
import json

import numpy as np
import pytest
import tokenizers
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from logits import logits_of_megatron, logits_of_transformers
from megatron.core.dist_checkpointing import ShardedTensor
from megatron_on_cpu import MODEL, fill, make_trainer
from ranks import on_ranks
from tools import DATA, convert, inspect

import shardkeep.megatron

FAMILIES = {
    "llama": "",
    "qwen2": "--add-qkv-bias",
    "qwen3": "--qk-layernorm --kv-channels 6",
    "mixtral": "--num-experts 4 --moe-ffn-hidden-size 16",
    "qwen3_moe": "--qk-layernorm --num-experts 4 --moe-ffn-hidden-size 16",
}


def save(flags, run):
    from megatron.training import checkpointing

    shardkeep.megatron.install()
    model, optimizer, scheduler = make_trainer(f"{flags} --save {run} --save-interval 1")
    optimizer.step()
    fill(model, optimizer)
    checkpointing.save_checkpoint(1, model, optimizer, scheduler, 0)
    return logits_of_megatron(model)[..., :120]


def start_from(flags, run):
    shardkeep.megatron.install()
    if dist.get_rank() == 0:
        (run / "latest_checkpointed_iteration.txt").write_text("release")
    dist.barrier()
    return logits_of_megatron(make_trainer(f"{flags} --load {run}")[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_model_goes_to_transformers_by_its_arguments_and_back(tmp_path, family):
    flags = f"{MODEL} {FAMILIES[family]} --rotary-base 500 --make-vocab-size-divisible-by 128"
    [expected] = on_ranks(1, save, flags, tmp_path / "run")
    hub, back = tmp_path / "hub", tmp_path / "back/release"
    shown = convert(tmp_path / "run", hub, "--to", "safetensors", "--map", "megatron-to-hf").stderr
    assert "vocabulary of 128 is cut to 120" in shown
    assert json.loads((hub / "config.json").read_text())["model_type"] == family
    assert transformers.AutoConfig.from_pretrained(hub).eos_token_id == 119
    np.testing.assert_allclose(logits_of_transformers(hub), expected, atol=1e-5)

    convert(hub, back, "--map", "hf-to-megatron", "--tp", 2, "--pp", 2)
    convert(back, tmp_path / "again", "--to", "safetensors", "--map", "megatron-to-hf")
    assert inspect("diff", hub, tmp_path / "again").stdout == "identical\n"
    [found] = on_ranks(1, start_from, flags, back.parent)
    assert np.array_equal(found[..., :120], expected)


def refusal_to_start(flags, run):
    with pytest.raises(shardkeep.Error) as refused:
        start_from(flags, run)
    return str(refused.value)


def test_a_mapped_model_does_not_start_with_another_rotary_base(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 120}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, rope_theta=500, rms_norm_eps=1e-5)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "hub")
    convert(tmp_path / "hub", tmp_path / "run/release", "--map", "hf-to-megatron")
    [said] = on_ranks(1, refusal_to_start, MODEL, tmp_path / "run")
    assert "describes: rotary_base is 10000 and not 500" in said


def test_a_real_model_goes_to_megatron_and_comes_back_bit_identical(tmp_path):
    hub = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"]
    )
    convert(hub, tmp_path / "run/release", "--map", "hf-to-megatron", "--tp", 3, "--pp", 2)
    flags = (
        "--num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9"
        " --group-query-attention --num-query-groups 3 --swiglu --normalization RMSNorm"
        " --position-embedding-type rope --rotary-base 100000 --disable-bias-linear"
        " --vocab-size 49152 --skip-train --no-initialization"
    )
    [found] = on_ranks(1, start_from, flags, tmp_path / "run")
    np.testing.assert_allclose(found, logits_of_transformers(hub), atol=1e-3)
    convert(tmp_path / "run", tmp_path / "back", "--to", "safetensors", "--map", "megatron-to-hf")
    assert inspect("diff", hub, tmp_path / "back").stdout == "identical\n"


@pytest.mark.parametrize(
    ("saved", "given", "status", "words"),
    [
        ({"moe_router_topk_scaling_factor": 2.5}, {}, 1, "moe_router_topk_scaling_factor = 2.5"),
        ({"window_size": (7, 3)}, {}, 1, "window_size = [7,3]"),
        ({"window_size": (7, 0)}, {"model_type": "llama"}, 1, "window_size = [7,0]"),
        ({"rotary_interleaved": True}, {}, 1, "rotary_interleaved = true"),
        ({"untie_embeddings_and_output_weights": True}, {}, 1, "output_layer.weight"),
        ({"num_attention_heads": 4}, {}, 1, "trained with 4"),
        ({}, {"rope_parameters": {"rope_theta": 5}}, 0, "rope_theta is 5, and is used, but"),
        ({}, {"model_type": "llama", "hidden_size": 32, "rope_theta": 5}, 1, "trained with 10000"),
        ({"tokenizer_type": "HuggingFaceTokenizer"}, {}, 1, "nothing says its eos_token_id"),
        ({"tokenizer_type": "HuggingFaceTokenizer"}, {"eos_token_id": [7, 9]}, 0, "wrote"),
    ],
)
def test_saved_arguments_are_not_ignored(tmp_path, saved, given, status, words):
    state = shardkeep.read(DATA / "megatron-dense-tp2/expected.safetensors")
    del state["output_layer.weight"]
    sizes = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "vocab_size": 128}
    sizes |= {"max_position_embeddings": 8, "norm_epsilon": 1e-5, "rotary_base": 10000}
    tensors = {name: ShardedTensor.from_rank_offsets(name, data) for name, data in state.items()}
    shardkeep.megatron.save(
        tensors | {"args": argparse.Namespace(**sizes, **saved)}, tmp_path / "a"
    )
    facts = tmp_path / "facts.json"
    facts.write_text(json.dumps({"num_attention_heads": 8, "num_key_value_heads": 4} | given))
    flags = ["--to", "safetensors", "--map", "megatron-to-hf", "--config", facts]
    assert words in convert(tmp_path / "a", tmp_path / "b", *flags, status=status).stderr


def test_the_tokenizer_and_its_stop_token_come_along(tmp_path):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(118)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="<start>", eos_token="<stop>"
    )
    tokenizer.save_pretrained(tmp_path / "words")
    flags = MODEL.replace("--vocab-size 120", "--tokenizer-type HuggingFaceTokenizer")
    on_ranks(1, save, f"{flags} --tokenizer-model {tmp_path}/words", tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "hub", "--to", "safetensors", "--map", "megatron-to-hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 119
    assert model.generation_config.bos_token_id == tokenizer.bos_token_id
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "hub")
    assert found.encode("w7<stop>") == [7, 119]
