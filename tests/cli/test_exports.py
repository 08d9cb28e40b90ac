"""What an export holds besides its weights, and what it replaces."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from tools import DATA, convert, inspect

TO_HUB = ["--to", "safetensors"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return folder


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def model(folder, files, **tensors):
    folder.mkdir()
    save_file(tensors or {"w": np.ones(2, "f4")}, folder / "model.safetensors")
    return write(folder, files)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_models_own_files_are_copied_and_no_others(tmp_path, out):
    own = {
        "config.json": {"auto_map": {"AutoModel": "net.Net"}, "script": "train.py"},
        "net.py": "from .layers import Block",
        "layers.py": "from .net import Net",
        "modules.json": [{"path": ""}, {"path": "2_Dense"}, {"path": "../elsewhere"}],
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": "weights",
        "additional_chat_templates/rag.jinja": "",
        "qformer_tokenizer/vocab.txt": "",
    }
    own |= dict.fromkeys(["merges.txt", "spiece.model", "LICENSE.txt", "README.md"], "")
    others = ["train.py", "trainer_state.json", "ds_config.json", "hosts.txt", "TODO.md"]
    others += ["secrets.yaml", "2_Dense/log.txt", "wandb/config.json", "../elsewhere/config.json"]
    source = model(tmp_path / "model", own | dict.fromkeys(others, "{}"))
    convert(source, tmp_path / "ours")
    convert(tmp_path / "ours", out, *TO_HUB)
    assert files_in(out) == {*own, "model.safetensors"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in own)


def test_megatrons_tokenizer_goes_beside_the_weights(tmp_path, out):
    source = shutil.copytree(DATA / "megatron-dense-tp2/ckpt", tmp_path / "step")
    convert(write(source, {"tokenizer/tokenizer.json": "{}"}), out, *TO_HUB)
    assert files_in(out) == {"model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize(
    ("said", "sizes", "wanted"),
    [
        ("float16", {"f4": 9}, "float32"),
        ("float32", {"f2": 9}, "float16"),
        ("float16", {"f4": 9, "f2": 1}, "float32"),
        ("float16", {"f4": 1, "f2": 9}, "float16"),
        ("float32", {"f4": 1, "f2": 9}, "float32"),
        ("bfloat16", {"i8": 9}, "bfloat16"),
    ],
)
def test_the_config_has_the_dtype_of_the_weights(tmp_path, out, said, sizes, wanted):
    tensors = {dtype: np.ones(size, dtype) for dtype, size in sizes.items()}
    config = {"dtype": said, "limit": float("inf")}
    convert(model(tmp_path / "model", {"config.json": config}, **tensors), out, *TO_HUB)
    assert config_of(out) == config | {"dtype": wanted}


@pytest.mark.parametrize("change", [0, 1])
def test_the_config_ties_only_a_head_that_equals_the_embedding(tmp_path, out, change):
    words = np.ones((700, 500), "f4")
    tensors = {"transformer.wte.weight": words, "lm_head.weight": words.copy()}
    tensors["lm_head.weight"][-1, -1] += change
    config = {"config.json": {"tie_word_embeddings": True}}
    convert(model(tmp_path / "model", config, **tensors), out, *TO_HUB)
    assert config_of(out) == {"tie_word_embeddings": not change}


def test_an_adapters_config_is_known_by_its_contents_and_its_names_are_checked(tmp_path, out):
    tensors = {"base_model.model.q.lora_A.default.weight": np.ones(2)}
    source = model(tmp_path / "model", {"config.json": {}}, **tensors)
    flags = [*TO_HUB, "--config", write(tmp_path, {"a.json": {"peft_type": "LORA"}}) / "a.json"]
    assert "--rename" in convert(source, out, *flags, status=1).stderr
    convert(source, out, *flags, "--rename", r"\.default\.=.")
    assert files_in(out) == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("to", ["safetensors", "dcp"])
def test_an_overwrite_leaves_nothing_of_the_older_model(llama, out, to):
    old = ["model.fp16.safetensors", "tf_model.h5", "part-a.bin", "chat_template.jinja"]
    old += ["model-00001-of-00002-0123abcd.safetensors", "additional_chat_templates/a.jinja"]
    old += [f"draft-{'0' * 32}-0"]
    mine = {"notes.txt", "draft-of-paper.md", "optimizer.pt", "README.md"}
    index = {"pytorch_model.bin.index.json": {"weight_map": {"w": "part-a.bin"}}}
    model(out, dict.fromkeys([*old, *mine, "config.json"], "{}") | index)
    convert(llama, out, "--to", to, "--overwrite")
    weights = {"model.safetensors"}
    if to == "dcp":
        weights = {".metadata", next(out.glob("*.distcp")).name}
    assert {file.name for file in out.iterdir()} == {
        *mine,
        *weights,
        "config.json",
        "generation_config.json",
    }
    assert inspect("diff", llama, out).stdout == "identical\n"


def test_an_overwrite_replaces_the_files_of_subfolders(tmp_path, out):
    model(out, {"config.json": {}, "a_tokenizer/vocab.txt": "old", "a_tokenizer/merges.txt": ""})
    new = {"config.json": "{}", "a_tokenizer/vocab.txt": "new", "b_tokenizer/vocab.txt": "new"}
    convert(model(tmp_path / "model", new), out, *TO_HUB, "--overwrite")
    assert {name: (out / name).read_text() for name in files_in(out) - {"model.safetensors"}} == new


def test_later_weights_keep_the_tokenizer_and_correct_the_config_that_are_there(tmp_path, out):
    model(out, {"config.json": {"dtype": "float32"}, "tokenizer.json": "{}"})
    save_file({"w": np.ones(2, "f2")}, tmp_path / "later.safetensors")
    convert(tmp_path / "later.safetensors", out, *TO_HUB, "--overwrite")
    assert files_in(out) == {"config.json", "tokenizer.json", "model.safetensors"}
    assert config_of(out) == {"dtype": "float16"}


@pytest.mark.parametrize("where", [100, 5000, -9])
def test_damage_is_not_passed_on_in_files_that_would_be_shared(llama, tmp_path, out, where):
    convert(llama, tmp_path / "ours", "--ranks", 3)
    file = max((tmp_path / "ours").glob("data-*"))
    data = bytearray(file.read_bytes())
    data[where] ^= 1
    file.write_bytes(data)
    said = convert(tmp_path / "ours", out, "--rename", "^model=net", status=1).stderr
    assert file.name in said
    assert not out.exists()


@pytest.mark.parametrize("name", ["out.safetensors", "out"])
def test_a_cast_that_overflows_names_the_key_and_writes_nothing(tmp_path, name):
    tensors = {"mask": np.full(9, -np.inf, "f4"), "big": np.ones((600, 600), "f4")}
    convert(model(tmp_path / "a", {}, **tensors), tmp_path / "fine", "--dtype", "f16")
    tensors["big"][599, 3] = 70_000
    source = model(tmp_path / "b", {}, **tensors)
    said = convert(source, tmp_path / name, "--dtype", "f16", status=1).stderr
    assert "'big': a number in it is too large for F16" in said
    assert not (tmp_path / name).exists()
