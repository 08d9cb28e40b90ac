import json
import resource
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from tools import BIN, convert, entries, read, snapshot, write_raw

BITS = {"BOOL": 8, "U8": 8, "I8": 8, "U16": 16, "I16": 16, "U32": 32, "I32": 32, "U64": 64}
BITS |= {"I64": 64, "F16": 16, "BF16": 16, "F32": 32, "F64": 64, "C64": 64, "F8_E4M3": 8}
BITS |= {"F8_E5M2": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F4": 4}
BITS |= {"F6_E2M3": 6, "F6_E3M2": 6}


def extents(entry):
    return [piece["extent"] for piece in entry["pieces"]]


def test_every_dtype_survives_import_reshard_and_export(tmp_path):
    header, size = {}, 0
    for dtype, bits in BITS.items():
        end = size + 5 * 20 * bits // 8
        header[dtype] = {"dtype": dtype, "shape": [5, 20], "data_offsets": [size, end]}
        size = end
    source = write_raw(tmp_path / "in.safetensors", header, np.random.default_rng(0).bytes(size))
    convert(source, tmp_path / "columns", "--ranks", 3, "--shard", "*=1")
    convert(tmp_path / "columns", tmp_path / "rows", "--ranks", 2, "--shard", "*=0")
    convert(tmp_path / "rows", tmp_path / "out.safetensors")
    assert read(tmp_path / "out.safetensors") == read(source)


def test_the_first_rule_wins_and_unmatched_tensors_stay_whole(tmp_path, out):
    shapes = {"a.w": (13, 6), "b.w": (4, 6), "b.bias": (6,), "c": (2, 2), "none": (0, 8), "s": ()}
    source = tmp_path / "in.safetensors"
    save_file({name: np.ones(shape, np.float32) for name, shape in shapes.items()}, source)
    done = convert("--shard", "b.*=1", "--shard", "*.w=-2", source, out, "--ranks", 4)
    found = entries(out)
    assert extents(found["a.w"]) == [[4, 6], [4, 6], [4, 6], [1, 6]]
    assert extents(found["b.w"]) == [[4, 2]] * 3
    assert [extents(found[name]) for name in ["b.bias", "c", "none", "s"]] == [
        [[6]],
        [[2, 2]],
        [],
        [[]],
    ]
    assert "'b.bias'" in done.stderr
    assert done.stdout == ""
    convert(out, tmp_path / "back.safetensors")
    assert read(tmp_path / "back.safetensors") == read(source)


def test_a_folder_has_a_true_index_and_files_within_the_limit(llama, out):
    convert(llama, out, "--to", "safetensors", "--max-file-size", "6KB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert read(out) == read(llama)
    assert index["metadata"]["total_size"] == sum(len(t[2]) for t in read(llama).values())
    files = {file.name: read(file) for file in out.glob("*.safetensors")}
    assert len(files) > 2
    assert index["weight_map"] == {name: file for file, held in files.items() for name in held}
    for held in files.values():
        assert len(held) == 1 or sum(len(t[2]) for t in held.values()) <= 6000


def test_overwriting_a_folder_leaves_nothing_stale_and_keeps_other_files(llama, out):
    out.mkdir()
    (out / "config.json").write_text("{}")
    (out / "notes").touch()
    for size in ["6KB", "6KB", "1GB", "12KB"]:
        convert(llama, out, "--to", "safetensors", "--max-file-size", size, "--overwrite")
        assert read(out) == read(llama)
        assert (out / "model.safetensors.index.json").exists() == (size != "1GB")
        others = {file.name for file in out.iterdir() if not file.name.startswith("model")}
        assert others == {"config.json", "generation_config.json", "notes"}
        assert (out / "config.json").read_bytes() == (llama / "config.json").read_bytes()


def test_text_metadata_is_carried_through(tmp_path, out):
    save_file({"w": np.ones(2)}, tmp_path / "in.safetensors", {"licence": "é"})
    convert(tmp_path / "in.safetensors", out)
    convert(out, tmp_path / "back.safetensors")
    with safe_open(tmp_path / "back.safetensors", "np") as file:
        assert file.metadata() == {"licence": "é", "format": "pt"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["out"],
        ["out.safetensors"],
        ["out", "--to", "safetensors"],
        ["out", "--to", "safetensors", "--ranks", "2"],
        ["out", "--to", "dcp"],
    ],
)
def test_a_destination_is_replaced_only_by_request_and_only_by_a_whole_one(llama, arguments):
    folder = llama.parent
    convert(llama, *arguments, cwd=folder)
    before = snapshot(folder)
    assert "overwrite" in convert(llama, *arguments, cwd=folder, status=1).stderr

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = convert(
        llama, *arguments, "--overwrite", cwd=folder, preexec_fn=limit_file_size, status=1
    )
    assert "too large" in done.stderr
    assert snapshot(folder) == before


def test_the_source_is_never_the_destination(llama):
    before = snapshot(llama)
    (llama.parent / "alias").symlink_to(llama)
    shard = next(llama.glob("*.safetensors"))
    for arguments in [[llama, "--to", "safetensors"], [llama.parent / "alias"], [shard]]:
        assert "never changed" in convert(llama, *arguments, "--overwrite", status=1).stderr
    assert "never changed" in convert(llama, llama / "model.safetensors", status=1).stderr
    links = llama.parent / "links"
    links.mkdir()
    for file in llama.iterdir():
        (links / file.name).symlink_to(file)
    done = convert(links, llama, "--to", "safetensors", "--overwrite", status=1)
    assert "never changed" in done.stderr
    assert snapshot(llama) == before


def test_a_rule_that_cuts_nothing_is_an_error_and_writes_nothing(llama, out):
    for rule, cause in [("*.wieght=0", "matches no tensor"), ("*=5", "such an axis")]:
        assert cause in convert(llama, out, "--ranks", 2, "--shard", rule, status=1).stderr
        assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ranks", "0"], "--ranks"),
        (["--ranks", "two"], "--ranks"),
        (["--shard", "*=0"], "needs --ranks"),
        (["--ranks", "2", "--shard", "*"], "GLOB=AXIS"),
        (["--memory", "lots"], "'lots'"),
        (["--memory", "1MiB"], "at least"),
        (["--max-file-size", "1GB"], "--to safetensors"),
        (["--to", "safetensors", "--ranks", "2", "--max-file-size", "1GB"], "no --ranks"),
        (["--rename", "a"], "REGEX=TEXT"),
        (["--rename", "(a=b"], "not a regular expression"),
        (["--rename", r"(a)=\2"], "no group 2"),
        (["--dtype", "int8"], "'int8'"),
        (["--to", "onnx"], "onnx"),
        (["--fast"], "--fast"),
    ],
)
def test_a_wrong_call_has_status_two(llama, out, arguments, cause):
    assert cause in convert(llama, out, *arguments, status=2).stderr
    assert not out.exists()


@pytest.mark.parametrize("to", ["shardkeep", "safetensors", "dcp"])
def test_an_interrupt_leaves_no_destination(llama, out, to):
    command = [BIN / "ckpt-convert", llama, out, "--to", to, "--ranks", "20000"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A shell has its background jobs ignore interrupts, and the tool respects that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not out.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 1
    assert not out.exists()
