"""Filters, renames, casts and dry runs."""

import json
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tools import BIN, DATA, convert, entries, inspect, read, snapshot

TRAINING = DATA / "dcp-torch213-3rank-fsdp2"


def test_the_weights_alone_come_out_under_new_names(tmp_path):
    edits = ["--include", "model.*", "--exclude", "*.bias", "--rename", r"^model\.(\d)=layer\1"]
    convert(TRAINING, tmp_path / "out.safetensors", *edits, "--rename", "weight$=w")
    everything = read(TRAINING / "expected.safetensors")
    assert read(tmp_path / "out.safetensors") == {
        f"layer{n}.w": everything[f"model.{n}.weight"] for n in [0, 1, 2, 4]
    }


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        (["--include", "model"], "'model.*'"),
        (["--include", "model.*", "--include", "nothing*"], "'nothing*' matches no key"),
        (["--exclude", "nothing*"], "matches no key"),
        (["--exclude", "*"], "leaves nothing"),
        (["--rename", "nothing=x"], "matches no key"),
        (["--rename", r"\d=n"], "gives both"),
        (["--include", "model.0.weight", "--rename", ".*="], "no name"),
    ],
)
def test_an_edit_that_cannot_be_meant_is_an_error_with_no_output(out, edits, words):
    assert words in convert(TRAINING, out, *edits, status=1).stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("letters", "pattern"),
    [(60, "(a+)+b"), (2000, "(" * 500 + "a" + ")" * 500 + "*")],
    ids=["steps", "stack"],
)
def test_a_pattern_that_would_never_end_or_would_crash_is_an_error(tmp_path, out, letters, pattern):
    save_file({"a" * letters: np.ones(2)}, tmp_path / "in.safetensors")
    done = convert(tmp_path / "in.safetensors", out, "--rename", f"{pattern}=x", status=1)
    assert "too complex to match" in done.stderr
    assert not out.exists()


def test_a_deep_pattern_does_not_depend_on_the_stack_of_the_process(tmp_path, out):
    def limit_stack():
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))

    save_file({"a": np.ones(2)}, tmp_path / "in.safetensors")
    rule = "(?:" * 6000 + "a" + ")" * 6000 + "=x"
    convert(tmp_path / "in.safetensors", out, "--rename", rule, preexec_fn=limit_stack)
    assert list(entries(out)) == ["x"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_long_phase_before_the_first_write(tmp_path, out, number):
    source = tmp_path / "in.safetensors"
    save_file({f"{'a' * 21}{i}": np.ones(1) for i in range(20_000)}, source)  # An hour's matching.
    command = [BIN / "ckpt-convert", source, out, "--rename", "(a+)+b=x"]

    def has_begun(process):  # Whether it has read the source's header.
        return (
            int(Path(f"/proc/{process.pid}/io").read_text().split()[1]) > source.stat().st_size / 2
        )

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not has_begun(process) and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(number)
            assert "interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert not out.exists()


@pytest.mark.parametrize("to", ["shardkeep", "safetensors", "dcp"])
def test_a_cast_rounds_floats_and_leaves_the_rest(tmp_path, out, to):
    numbers = np.random.default_rng(0).normal(size=(700, 500))
    tensors = {"a": numbers, "b": numbers.astype("f4"), "steps": np.arange(5)}
    save_file(tensors, tmp_path / "in.safetensors")
    convert(tmp_path / "in.safetensors", out, "--to", to, "--dtype", "fp16")
    convert(out, tmp_path / "back.safetensors")
    for name, found in load_file(tmp_path / "back.safetensors").items():
        wanted = tensors[name] if name == "steps" else tensors[name].astype("f2")
        assert (found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes())
    gap = np.abs(numbers - numbers.astype("f2")).max()
    line = inspect("diff", tmp_path / "in.safetensors", out, status=1).stdout.splitlines()[0]
    assert line.startswith("a: F64 [700, 500] in the first, F16 [700, 500] in the second; ")
    assert line.endswith(f"by at most {gap:g}")


def test_a_cast_is_noted_in_the_config(llama, out):
    convert(llama, out, "--to", "safetensors", "--dtype", "float64")
    before, after = (json.loads((folder / "config.json").read_text()) for folder in [llama, out])
    assert after == before | {"dtype": "float64"}


def test_a_rename_shares_the_data_and_outlives_its_source(tmp_path, out):
    source = tmp_path / "source"
    convert(TRAINING, source, "--ranks", 3, "--shard", "*=0")
    before = snapshot(source)
    assert "shared" in convert(source, out, "--rename", "^model=net").stderr
    assert snapshot(source) == before
    old, new = (sorted(folder.glob("data-*")) for folder in [source, out])
    assert [file.read_bytes() for file in old] == [file.read_bytes() for file in new]
    assert entries(out)["net.0.weight"]["pieces"] == entries(source)["model.0.weight"]["pieces"]

    convert(out, source, "--rename", "^net=model", "--overwrite")
    assert inspect("diff", TRAINING, source).stdout == "identical\n"
    convert(DATA / "hf-lora-tiny", source, "--overwrite")
    assert inspect("verify", out).stdout.startswith("ok")


def test_what_is_left_out_does_not_linger_in_shared_files(tmp_path, out):
    convert(TRAINING, tmp_path / "source")
    convert(tmp_path / "source", out, "--exclude", "optim.*")
    moments = read(TRAINING / "expected.safetensors")["optim.state.0.weight.exp_avg_sq"][2]
    assert not any(moments in data for data in snapshot(out).values())


def test_a_tensor_keeps_its_bytes_when_its_twin_is_left_out(tmp_path, out):
    source = DATA / "torchsave-torch213-tied/pytorch_model.bin"
    [(name, twin)] = [(e["name"], e["tied_to"]) for e in entries(source).values() if "tied_to" in e]
    convert(source, tmp_path / "ours")
    convert(tmp_path / "ours", out, "--exclude", twin)
    convert(out, tmp_path / "out.safetensors")
    expected = read(source.parent / "expected.safetensors")
    assert read(tmp_path / "out.safetensors")[name] == expected[twin]


@pytest.mark.parametrize("to", ["shardkeep", "safetensors", "dcp"])
def test_a_dry_run_shows_the_plan_makes_the_same_checks_and_writes_nothing(llama, out, to):
    edits = ["--include", "*.norm.*", "--rename", r"^model\.=", "--dtype", "f64", "--dry-run"]
    done = convert(llama, out, "--to", to, *edits)
    lines = done.stdout.splitlines()
    assert lines[0].startswith("norm.weight: F64 [")
    assert lines[0].endswith(", renamed from model.norm.weight")
    assert [line.split()[0] for line in lines[1:]] == ["write", "copy", "copy"]
    assert "would write 1 tensor" in done.stderr
    assert not out.exists()
    out.mkdir()
    (out / "mine").touch()
    assert "not empty" in convert(llama, out, "--to", to, *edits, status=1).stderr
