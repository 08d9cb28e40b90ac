"""--map, --tp, --pp and --ep, with no Megatron."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tools import DATA, convert, entries, inspect

DENSE, MOE = DATA / "megatron-dense-tp2", DATA / "megatron-moe-ep2"
FACTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 100}


@pytest.fixture
def to_hub(tmp_path):
    def run(source, name, facts, *more, **options):
        (tmp_path / "facts.json").write_text(json.dumps(facts))
        flags = ["--map", "megatron-to-hf", "--config", tmp_path / "facts.json", *more]
        return convert(source, tmp_path / name, *flags, **options).stderr

    return run


def test_fused_and_stacked_tensors_come_apart_and_padding_is_cut(to_hub, tmp_path):
    to_hub(DENSE / "ckpt", "a.safetensors", FACTS)
    found, stored = load_file(tmp_path / "a.safetensors"), load_file(DENSE / "expected.safetensors")
    qkv = stored["decoder.layers.self_attention.linear_qkv.weight"][2].reshape(4, 16, 32)
    expected = {
        "model.embed_tokens.weight": stored["embedding.word_embeddings.weight"][:100],
        "model.layers.2.self_attn.q_proj.weight": qkv[:, :8].reshape(32, 32),
        "model.layers.2.self_attn.v_proj.weight": qkv[:, 12:].reshape(16, 32),
        "model.layers.3.mlp.up_proj.weight": stored["decoder.layers.mlp.linear_fc1.weight"][3, 48:],
    }
    assert len(found) == 4 * 9 + 3
    assert all(np.array_equal(found[name], tensor) for name, tensor in expected.items())


def test_layers_with_keys_of_their_own_give_the_same(to_hub, tmp_path):
    tensors = {}
    convert(MOE / "ckpt", tmp_path / "stacked.safetensors", "--dtype", "f32")
    for name, tensor in load_file(tmp_path / "stacked.safetensors").items():
        start, layers, rest = name.partition("layers.")
        by_layer = {f"{start}layers.{i}.{rest}": part for i, part in enumerate(tensor)}
        tensors |= by_layer if layers else {name: tensor}
    save_file(tensors, tmp_path / "apart.safetensors")
    convert(tmp_path / "apart.safetensors", tmp_path / "cut", "--pp", 2, "--ep", 2, "--tp", 2)
    to_hub(tmp_path / "cut", "a.safetensors", FACTS)
    to_hub(MOE / "ckpt", "b.safetensors", FACTS, "--dtype", "f32")
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight" in entries(
        tmp_path / "a.safetensors"
    )
    inspect("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors")


@pytest.mark.parametrize(
    ("name", "facts", "words"),
    [
        ("a.safetensors", {"vocab_size": 100}, "nothing says its num_attention_heads"),
        ("a.safetensors", FACTS | {"vocab_size": None}, "nothing says its vocab_size"),
        ("a.safetensors", FACTS | {"vocab_size": 129}, "128 rows, and vocab_size is 129"),
        ("a.safetensors", FACTS | {"head_dim": 8}, "64 rows"),
        ("a.safetensors", FACTS | {"model_type": "gpt2"}, "only for deepseek_v3, gemma2"),
        ("a.safetensors", FACTS | {"tie_word_embeddings": True}, "an output layer of its own"),
        ("folder", FACTS, "rms_norm_eps, rope_theta"),
    ],
)
def test_a_fact_that_is_missing_or_wrong_is_named(to_hub, tmp_path, name, facts, words):
    assert words in to_hub(DENSE / "ckpt", name, facts, status=1)
    assert not (tmp_path / name).exists()


def test_a_tensor_that_is_unknown_or_absent_is_named(llama, out):
    to_megatron = [llama, out, "--map", "hf-to-megatron"]
    refused = convert(*to_megatron, "--exclude", "*.1.self_attn.k_proj.*", status=1)
    assert "linear_qkv.weight" in refused.stderr
    assert "direction" in convert(llama, out, "--map", "megatron-to-hf", status=1).stderr


def test_each_rank_gets_the_boxes_that_megatron_gives_it(out):
    convert(DENSE / "ckpt", out, "--tp", 2)
    theirs, ours = entries(DENSE / "ckpt"), entries(out)

    def boxes(entry):
        return sorted(
            (piece["offset"], piece["extent"], piece["file"]) for piece in entry["pieces"]
        )

    assert all(boxes(ours[name]) == boxes(theirs[name]) for name in theirs if "weight" in name)
    assert inspect("diff", DENSE / "ckpt", out).stdout == "identical\n"


def test_a_layout_that_cannot_be_is_refused(llama, out):
    assert (
        "4 layers cannot be cut into 3" in convert(DENSE / "ckpt", out, "--pp", 3, status=1).stderr
    )
    assert "no experts" in convert(DENSE / "ckpt", out, "--ep", 2, status=1).stderr
    assert "hf-to-megatron" in convert(llama, out, "--tp", 2, status=1).stderr
    assert "--ranks" in convert(llama, out, "--tp", 2, "--ranks", 2, status=2).stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mlp.linear_fc2.weight": None}, "has 'decoder.layers.mlp.linear_fc2.weight', and the"),
        ({"self_attention.q_layernorm.weight": (4, 4)}, "has 'decoder.layers.self_attention.k_lay"),
        ({"mlp.linear_fc1.layer_norm_bias": (4, 32)}, "no place for it"),
        ({"mlp.router.weight": (4, 2, 32)}, "a mixtral model"),
    ],
)
def test_a_source_that_is_no_whole_model_of_a_family_is_refused(to_hub, tmp_path, change, words):
    tensors = load_file(DENSE / "expected.safetensors")
    for name, shape in change.items():
        tensors[f"decoder.layers.{name}"] = shape and np.zeros(shape, np.float32)
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "a.safetensors")
    assert words in to_hub(tmp_path / "a.safetensors", "b.safetensors", FACTS, status=1)


@pytest.mark.parametrize("change", [0, 1])
def test_a_head_is_dropped_as_tied_only_if_it_equals_the_embedding(llama, tmp_path, out, change):
    convert(llama, tmp_path / "hub", "--to", "safetensors", "--dtype", "f32")
    tensors = load_file(tmp_path / "hub/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["lm_head.weight"][-1, -1] += change
    save_file(tensors, tmp_path / "hub/model.safetensors")
    config = tmp_path / "hub/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    convert(config.parent, out, "--map", "hf-to-megatron")
    assert ("output_layer.weight" in entries(out)) == bool(change)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (not change)
    if change:
        convert(out, tmp_path / "back.safetensors", "--map", "megatron-to-hf")
        inspect("diff", config.parent, tmp_path / "back.safetensors")


@pytest.mark.parametrize("more", [[], ["--exclude", "*.SCB"]])
def test_a_quantized_model_is_not_mapped_with_or_without_its_scales(llama, tmp_path, out, more):
    convert(llama, tmp_path / "hub", "--to", "safetensors", "--dtype", "f32")
    tensors = load_file(tmp_path / "hub/model.safetensors")
    name = "model.layers.1.mlp.down_proj"
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].astype(np.int8)
    save_file(tensors | {f"{name}.SCB": np.ones(3)}, tmp_path / "hub/model.safetensors")
    said = convert(tmp_path / "hub", out, "--map", "hf-to-megatron", *more, status=1).stderr
    assert f"'{name}.weight' is I8" in said
    assert "dequantize" in said


def test_infinity_in_a_configuration_matters_only_in_a_fact_that_is_used(llama, tmp_path, out):
    convert(llama, tmp_path / "plain", "--map", "hf-to-megatron")
    config = json.loads((llama / "config.json").read_text())
    more = {"limits": [float("-inf"), float("nan")], "note": 'a "NaN" \\', "best": float("inf")}
    (llama / "config.json").write_text(json.dumps(more | config))
    convert(llama, out, "--map", "hf-to-megatron")
    assert inspect("diff", tmp_path / "plain", out).stdout == "identical\n"
    assert (out / "config.json").read_text() == (llama / "config.json").read_text()
    (llama / "config.json").write_text(json.dumps(config | {"rms_norm_eps": float("inf")}))
    said = convert(llama, tmp_path / "other", "--map", "hf-to-megatron", status=1).stderr
    assert "its rms_norm_eps is Infinity" in said


def test_names_without_their_prefix_come_back_without_it(llama, tmp_path, out):
    convert(llama, tmp_path / "bare", "--to", "safetensors", "--rename", r"^model\.=")
    convert(tmp_path / "bare", out, "--map", "hf-to-megatron")
    convert(out, tmp_path / "back.safetensors", "--map", "megatron-to-hf")
    assert inspect("diff", tmp_path / "bare", tmp_path / "back.safetensors").stdout == "identical\n"


def test_two_names_for_one_norm_must_agree(to_hub, tmp_path):
    tensors = load_file(DENSE / "expected.safetensors")
    twin = tensors["decoder.layers.mlp.linear_fc1.layer_norm_weight"].copy()
    tensors["decoder.layers.pre_mlp_layernorm.weight"] = twin
    save_file(tensors, tmp_path / "a.safetensors")
    to_hub(tmp_path / "a.safetensors", "b.safetensors", FACTS)
    twin[-1, -1] += 1
    save_file(tensors, tmp_path / "a.safetensors")
    assert "but they differ" in to_hub(tmp_path / "a.safetensors", "c.safetensors", FACTS, status=1)
