"""safetensors files and Hugging Face folders, in the forms that they really come in."""

import json

import pytest
from tools import DATA, convert, entries, read, write_raw

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00004.safetensors"
TENSOR = {"dtype": "I16", "shape": [2], "data_offsets": [0, 4]}


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index)
    (folder / INDEX).write_text(json.dumps(index))


def as_hub_cache(folder):
    (folder.parent / "blobs").mkdir()
    for file in list(folder.iterdir()):
        file.rename(folder.parent / "blobs" / file.name)
        file.symlink_to(f"../blobs/{file.name}")


def as_saved_on_windows(folder):
    (folder / INDEX).write_bytes(
        b"\xef\xbb\xbf" + (folder / INDEX).read_bytes().replace(b"\n", b"\r\n")
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: None,
        as_hub_cache,
        as_saved_on_windows,
        lambda folder: (folder / INDEX).rename(folder / "model.safetensors.index.fp16.json"),
        lambda folder: write_raw(folder / "consolidated.safetensors", {"x": TENSOR}, b"abcd"),
        lambda folder: edit_index(folder, lambda index: index.update(metadata={"total_size": 1})),
        lambda folder: edit_index(folder, lambda index: index["weight_map"].popitem()),
    ],
)
def test_an_ordinary_folder_is_read_whole(llama, tmp_path, change):
    expected = read(llama)
    change(llama)
    convert(llama, tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == expected


def test_an_adapter_folder_is_read(tmp_path):
    convert(DATA / "hf-lora-tiny", tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == read(DATA / "hf-lora-tiny")


def point_index_at(file):
    return lambda folder: edit_index(folder, lambda index: index["weight_map"].update(x=file))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: (folder / SHARD).unlink(), [SHARD, "missing"]),
        (lambda folder: (folder / INDEX).unlink(), ["no index"]),
        (lambda folder: (folder / INDEX).write_text("{"), [INDEX, "JSON"]),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]), [SHARD, "cut short"]),
        (
            lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
            ["Git LFS"],
        ),
        (lambda folder: write_raw(folder / "model.safetensors", {}), ["both", INDEX]),
        (point_index_at(SHARD), ["'x'", SHARD]),
        (point_index_at(f"../llama/{SHARD}"), ["outside"]),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(llama, out, change, words):
    change(llama)
    message = convert(llama, out, status=1).stderr
    assert all(word in message for word in words), message
    assert not out.exists()


@pytest.mark.parametrize(
    "header",
    [
        b' \n{"x":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}} ',
        {"x": TENSOR, "__metadata__": None},
        {"x": TENSOR | {"note": 1}, "__metadata__": {}},
        {"x": TENSOR, "empty": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}},
    ],
)
def test_what_the_reference_reader_accepts_is_accepted(tmp_path, header):
    source = write_raw(tmp_path / "in.safetensors", header, b"abcd")
    convert(source, tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == read(source)


def test_a_file_may_have_no_tensors(tmp_path, out):
    convert(write_raw(tmp_path / "in.safetensors", {}), out)
    assert entries(out) == {}


@pytest.mark.parametrize(
    ("header", "data", "cause"),
    [
        ({"x": TENSOR}, b"abcde", "after its last tensor"),
        ({"x": TENSOR, "y": TENSOR}, b"abcd", "overlaps"),
        ({"x": TENSOR | {"data_offsets": [1, 5]}}, b"abcde", "hole"),
        ({"x": TENSOR | {"shape": [3]}}, b"abcd", "takes 6 bytes"),
        ({"x": TENSOR | {"shape": [-2]}}, b"abcd", "shape"),
        ({"x": TENSOR | {"shape": [2**40, 2**40]}}, b"abcd", "too large"),
        ({"x": TENSOR | {"dtype": "F4", "shape": [7]}}, b"abcd", "inside a byte"),
        ({"x": TENSOR | {"dtype": "Q4"}}, b"abcd", "'Q4'"),
        ({"x": TENSOR, "__metadata__": {"a": 1}}, b"abcd", "strings"),
        ({"x": TENSOR, "__metadata__": {"DCP_SHARDING_INFO": ""}}, b"abcd", "DCP"),
        (b"{}\0\0", b"", "NUL"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(tmp_path, out, header, data, cause):
    message = convert(write_raw(tmp_path / "in.safetensors", header, data), out, status=1).stderr
    assert cause in message
    assert "in.safetensors" in message
