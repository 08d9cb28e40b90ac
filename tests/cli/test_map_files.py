"""--map with a file of the user's own."""

import json

import numpy as np
import pytest
from manual import samples
from safetensors.numpy import load_file, save_file
from tools import ROOT, convert, entries, inspect

LLAMA = """\
# A Llama, with a comment that is not ASCII: é.
include llama
family llama LlamaForCausalLM

tensor layer mlp.linear_fc1.weight
  hub mlp.gate_proj.weight mlp.up_proj.weight  # Gate first.
  shares (3
          - 2), 1
  cut gated
"""

MIXER = "decoder.layers.mixer.weight"
OWN = """\
family own OwnForCausalLM
prefix net.
layers net.blocks.
pair num_layers depth
pair num_experts width
argument swiglu = activation == "silu"
require depth < 3
  because "it is too deep"

tensor layer mixer.weight
  hub "mix-in.weight" transposed interleaved
  shares 1, 1, 1
  cut column
  bias when layer >= 0

tensor expert bank.weight
  hub "bank.{expert}.a" "bank.{expert}.b"
  shares 2, 1
  groups 2
"""


@pytest.fixture
def by_file(tmp_path):
    def run(text, source, name, *more, **options):
        (tmp_path / "my.map").write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = ["--map", tmp_path / "my.map", *more]
        return convert(source, tmp_path / name, *flags, **options).stderr

    return run


def test_a_family_of_ones_own_is_mapped_both_ways(by_file, tmp_path):
    random, hub, tensors = np.random.default_rng(0), tmp_path / "hub", {}
    shapes = {"mix-in.weight": (5, 12), "mix-in.bias": (12,)}
    shapes |= {f"bank.{i}.{part}": (rows, 3) for i in "01" for part, rows in [("a", 4), ("b", 2)]}
    for name, shape in shapes.items():
        tensors |= {f"net.blocks.{i}.{name}": random.random(shape, np.float32) for i in range(2)}
    hub.mkdir()
    save_file(tensors, hub / "model.safetensors")
    config = {"model_type": "own", "hidden_size": 5, "depth": 2, "width": 2, "activation": "silu"}
    (hub / "config.json").write_text(json.dumps(config))

    assert "these: --num-experts 2 --num-layers 2 --swiglu" in by_file(OWN, hub, "run", "--tp", 2)
    assert len({p["file"] for p in entries(tmp_path / "run")[MIXER]["pieces"]}) == 2
    convert(tmp_path / "run", tmp_path / "run.safetensors")
    found = load_file(tmp_path / "run.safetensors")
    mixed, a, b = (tensors[f"net.blocks.1.{x}"] for x in ["mix-in.weight", "bank.0.a", "bank.0.b"])
    assert np.array_equal(found[MIXER][1], np.concatenate([mixed.T[i::3] for i in range(3)]))
    fused = np.concatenate([a[:2], b[:1], a[2:], b[1:]])
    assert np.array_equal(found["decoder.layers.bank.weight"][1, 0], fused)

    by_file(OWN, tmp_path / "run", "back", "--to", "safetensors")
    assert inspect("diff", hub, tmp_path / "back").stdout == "identical\n"
    assert "too deep" in by_file(OWN.replace("< 3", "< 2"), hub, "other", status=1)


def test_the_map_in_the_manual_reads_a_fused_gate(by_file, llama, tmp_path, out):
    hub = tmp_path / "hub"
    convert(llama, hub, "--to", "safetensors", "--dtype", "f32")
    convert(hub, out, "--map", "hf-to-megatron")
    tensors = load_file(hub / "model.safetensors")
    for mlp in ["model.layers.0.mlp", "model.layers.1.mlp"]:
        parts = [tensors.pop(f"{mlp}.{part}_proj.weight") for part in ["gate", "up"]]
        tensors[f"{mlp}.gate_up.weight"] = np.concatenate(parts)
    save_file(tensors, hub / "model.safetensors")
    config = hub / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"my_llama"'))
    by_file(*samples("docs/maps.md", "text"), hub, "own")
    assert inspect("diff", out, tmp_path / "own").stdout == "identical\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LLAMA,
        LLAMA.replace("\n", "\r\n"),
        LLAMA.replace("\n", "\r"),
        LLAMA.rstrip(),
        LLAMA.replace(" ", "\t"),
        LLAMA.replace("\n", " \t \n"),
        LLAMA.encode("latin-1"),
        (ROOT / "src/convert/megatron/families/llama.map").read_text(),
    ],
    ids=["BOM", "CRLF", "CR", "no newline", "tabs", "trailing", "Latin-1", "built-in"],
)
def test_a_file_gives_the_same_however_it_was_saved(by_file, llama, tmp_path, out, text):
    convert(llama, out, "--map", "hf-to-megatron")
    by_file(text, llama, "own")
    assert inspect("diff", out, tmp_path / "own").stdout == "identical\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tensors layer a", "there is no statement 'tensors'"),
        ("tensor block a", "expected one of first, layer, expert, last, but found 'block'"),
        ("cut row", "'cut of mlp.linear_fc1.weight' is already given in"),
        ("hub a b c", "it has 3 names, and the tensor's `shares` has 2 parts"),
        ("hub a.{expert}", "braces can hold only {expert}"),
        ("include qwen2", "`include` must come first"),
        ("let a = (1 +", "a bracket is never closed"),
        ('let a = "b', "a quote is never closed"),
        ("let a = 1 2", "expected the end of the line, but found '2'"),
        ("let a = 1.2.3", "expected a number"),
        ("let a = max(1)", "there is no function 'max'"),
        ("let\u00a0a = 1", "only a comment or double quotes can hold"),
        ("let a = " + "(" * 5000, "the statement is too long"),
        ("let head_size = head_size", "it is defined by itself"),
        ("unit 1 / 0", "it divides by zero"),
        ("unit model_type * 2", '"llama" is no integer'),
        ("argument a = layer", "it needs a layer"),
        ("tensor layer a.weight", "the tensor has no `hub`"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named_with_its_file_and_line(by_file, llama, tmp_path, line, words):
    said = by_file(f"{LLAMA}{line}\n".replace("\n", "\r\n"), llama, "own", status=1)
    assert f"my.map', line 10: {words}" in said
    assert not (tmp_path / "own").exists()


def test_a_file_that_is_no_map_for_this_model_is_refused(by_file, llama, out):
    assert "save it as UTF-8" in by_file(LLAMA.encode("utf-16"), llama, "own", status=1)
    assert "has no `family` statement" in by_file("", llama, "own", status=1)
    assert "the map's `family` is 'qwen2'" in by_file("include qwen2", llama, "own", status=1)
    said = convert(llama, out, "--map", "hf-to-megatorn", status=1).stderr
    assert "takes hf-to-megatron, megatron-to-hf or a map file" in said
