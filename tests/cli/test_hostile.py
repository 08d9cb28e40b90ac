"""Files past the limits are refused by name, by tools that may use only 1 GiB."""

import json
import os
import resource
import struct

import pytest
from tools import BUILD, convert, inspect, write_raw


def cap_memory():
    if BUILD.name != "asan":  # It reserves terabytes of addresses.
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def refusal(path):
    errors = [
        inspect("list", path, status=1, preexec_fn=cap_memory).stderr,
        convert(path, path.parent / "out", status=1, preexec_fn=cap_memory).stderr,
    ]
    assert not (path.parent / "out").exists()
    assert all(path.name in error and len(error) < 1000 for error in errors)
    return errors[0]


def tensor(**changes):
    return {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | changes


HOSTILE_JSON = {
    "nesting": (lambda: b'{"a":' + b"[" * 20_000_000, "levels of nesting"),
    "numbers": (lambda: b'{"a":[' + b"0," * 10_000_000 + b"0]}", "items in its JSON"),
    "objects": (lambda: b'{"a":[' + b"{}," * 7_000_000 + b"{}]}", "items in its JSON"),
}


@pytest.mark.parametrize("kind", HOSTILE_JSON)
def test_json_that_would_fill_the_memory(kind, tmp_path):
    make, words = HOSTILE_JSON[kind]
    assert words in refusal(write_raw(tmp_path / "a.safetensors", make()))
    (tmp_path / "a.safetensors.index.json").write_bytes(make())
    assert words in refusal(tmp_path / "a.safetensors.index.json")


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"k" * 20_000: tensor()}, "bytes in a key"),
        ({"a": tensor(shape=[1] * 100_000)}, "16"),
        ({"a": tensor(shape=[1 << 40, 1 << 40])}, "'a'"),
        ({"a": tensor(dtype="X" * 100_000)}, "unknown dtype"),
        ({"a": tensor(shape=[1 << 50], data_offsets=[0, 1 << 50])}, "cut short"),
    ],
    ids=["name", "axes", "overflow", "dtype", "size"],
)
def test_a_tensor_that_is_absurd(header, words, tmp_path):
    assert words in refusal(write_raw(tmp_path / "a.safetensors", header))


@pytest.mark.parametrize("name", ["a.safetensors", "a.safetensors.index.json", "a/manifest"])
def test_a_huge_file_is_not_read_to_be_refused(name, tmp_path):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack("<Q", 3 << 30) + b"{")
    os.truncate(path, 4 << 30)
    assert "the limit" in refusal(path.parent if path.name == "manifest" else path)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a/../../x", "a\0b", ""])
def test_an_index_cannot_lead_outside_its_folder(name, tmp_path):
    write_raw(tmp_path / "x.safetensors", {"a": tensor()})
    folder = tmp_path / "model"
    (folder / "a").mkdir(parents=True)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    assert "outside its folder" in refusal(folder)


def test_brackets_in_names_and_a_hundred_thousand_tensors_are_within_the_limits(tmp_path):
    header = {f'"[[{{\\{i}': tensor() for i in range(100_000)}
    path = write_raw(tmp_path / "a.safetensors", header)
    assert "100000 tensors" in inspect("list", path, preexec_fn=cap_memory).stdout


def test_no_tool_prints_what_could_steer_a_terminal(tmp_path):
    name = "\x1b]0;x\x07\x9b\x7f\u202e\né"
    first = write_raw(tmp_path / "a.safetensors", {name: tensor(), "__metadata__": {name: name}})
    second = write_raw(tmp_path / "b.safetensors", {name: tensor(dtype="I8")})
    broken = write_raw(tmp_path / "c.safetensors", {name: tensor(dtype=name)})
    for text in [
        inspect("list", first).stdout,
        inspect("diff", first, second, status=1).stdout,
        refusal(broken),
    ]:
        assert "\\x1b]0;x\\x07\\u009b\\x7f\\u202e\\x0aé" in text
    assert all(line.isprintable() for line in inspect("list", "--json", first).stdout.split("\n"))
