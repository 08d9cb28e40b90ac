import numpy as np
import pytest
from safetensors.numpy import save_file
from tools import convert, entries, inspect


@pytest.fixture
def tensors():
    return {name: np.arange(24, dtype=np.float32).reshape(6, 4) + ord(name) for name in "abc"}


@pytest.fixture
def checkpoint(tmp_path, tensors, out):
    save_file(tensors, tmp_path / "in.safetensors")
    convert(tmp_path / "in.safetensors", out, "--ranks", 2, "--shard", "a=1")
    return out


def test_list_shows_keys_layout_and_totals(checkpoint):
    lines = [" ".join(line.split()) for line in inspect("list", checkpoint).stdout.splitlines()]
    assert lines == [
        "a F32 [6, 4] 96 B 1 x 2 pieces",
        "b F32 [6, 4] 96 B whole",
        "c F32 [6, 4] 96 B whole",
        "shardkeep: 3 tensors and 0 values, 288 B in 2 files",
    ]


def test_a_name_cannot_steer_the_terminal(tmp_path):
    save_file({"red\x1b[31m": np.ones(1)}, tmp_path / "in.safetensors")
    assert "red\\x1b[31m" in inspect("list", tmp_path / "in.safetensors").stdout
    assert list(entries(tmp_path / "in.safetensors")) == ["red\x1b[31m"]


def test_verify_names_just_the_damaged_tensors(checkpoint, tensors):
    assert inspect("verify", checkpoint).stdout.startswith("ok")
    for file in checkpoint.glob("data-*"):
        data = file.read_bytes()
        for name in "bc":
            data = data.replace(tensors[name].tobytes(), tensors[name][::-1].tobytes())
        file.write_bytes(data)
    lines = inspect("verify", checkpoint, status=1).stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["'b'", "'c'", "damaged"]
    assert "checksum" in convert(checkpoint, checkpoint.parent / "x.safetensors", status=1).stderr
    assert not (checkpoint.parent / "x.safetensors").exists()


def test_verify_also_checks_the_padding(checkpoint):
    file = next(checkpoint.glob("data-*"))
    data = bytearray(file.read_bytes())
    data[4000] = 1
    file.write_bytes(data)
    assert "padding" in inspect("verify", checkpoint, status=1).stdout


def test_diff_compares_bits_across_formats(checkpoint, tensors, tmp_path):
    assert inspect("diff", checkpoint, tmp_path / "in.safetensors").stdout == "identical\n"
    tensors["a"][5, 3] += 0.5
    tensors["a"][0, 0] -= 0.25
    tensors["b"] = tensors["b"].reshape(4, 6)
    tensors["d"] = tensors.pop("c")
    save_file(tensors, tmp_path / "other.safetensors")
    assert inspect("diff", checkpoint, tmp_path / "other.safetensors", status=1).stdout == (
        "a: 2 of 24 elements differ, by at most 0.5\n"
        "b: F32 [6, 4] in the first, F32 [4, 6] in the second\n"
        "c: only in the first\n"
        "d: only in the second\n"
        "different: 4 keys\n"
    )


def test_exit_statuses(tmp_path):
    assert "Examples" in inspect("--help").stdout
    assert "does not exist" in inspect("list", tmp_path / "none", status=1).stderr
    for arguments in [[], ["list"], ["diff", "one"], ["show", "x"]]:
        assert "--help" in inspect(*arguments, status=2).stderr
