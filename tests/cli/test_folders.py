"""Folders of runs, the files beside a model, exports by rank, terminals and mpirun."""

import contextlib
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tools import BIN, DATA, convert, inspect, read

MEGATRON = DATA / "megatron-dense-tp2/ckpt"


@pytest.mark.parametrize("stem", ["step-", "checkpoint-", ""])
def test_a_run_gives_its_highest_finished_step(llama, tmp_path, out, stem):
    run = tmp_path / "run"
    convert(MEGATRON, run / f"{stem}9")
    convert(llama, run / f"{stem}10", "--to", "dcp")
    convert(MEGATRON, run / f"{stem}11")
    (run / f"{stem}11/manifest").unlink()
    (run / "args.pt").touch()
    message = convert(run, out).stderr
    assert f"{stem}10', the latest step of the run; '{stem}11' is unfinished" in message
    assert inspect("diff", llama, out).stdout == inspect("diff", run, out).stdout == "identical\n"


def test_a_damaged_latest_step_is_not_passed_over(llama, tmp_path, out):
    for step in [1, 2]:
        convert(llama, tmp_path / f"run/step-{step}")
    (tmp_path / "run/step-2/manifest").write_bytes(b"SKMF")
    assert "step-2/manifest" in convert(tmp_path / "run", out, status=1).stderr


def test_megatrons_tracker_decides(llama, tmp_path, out):
    run = tmp_path / "run"
    tracker = run / "latest_checkpointed_iteration.txt"
    for name in ["iter_0000020", "release"]:
        shutil.copytree(MEGATRON, run / name)
    convert(llama, run / "iter_0000030", "--to", "dcp")
    for text, name in [("20\r\n", "iter_0000020"), ("release", "release")]:
        tracker.write_text(text, "utf-8-sig")
        assert name in convert(run, out, "--overwrite").stderr
        assert inspect("diff", MEGATRON, out).stdout == "identical\n"
    tracker.write_text("40")
    assert "'iter_0000040', which is not there" in convert(run, out, status=1).stderr


def test_a_model_in_the_hubs_cache_gives_its_main_snapshot(llama, tmp_path, out):
    shutil.copytree(llama, tmp_path / "models--a/snapshots/abc")
    (tmp_path / "models--a/refs").mkdir()
    (tmp_path / "models--a/refs/main").write_text("abc")
    convert(tmp_path / "models--a", out, "--to", "safetensors")
    assert read(out) == read(llama)


def test_config_and_tokenizer_travel_through_every_format(llama, tmp_path):
    beside = {file.name: file.read_bytes() for file in llama.glob("*config.json")}
    beside |= {"tokenizer.model": os.urandom(3 << 20), "chat_template.jinja": b"", "LICENSE": b"x"}
    for name, data in beside.items():
        (llama / name).write_bytes((b"\xef\xbb\xbf" if name == "config.json" else b"") + data)
    (llama / "optimizer.pt").touch()
    source = llama
    for to in ["dcp", "shardkeep", "safetensors"]:
        convert(source, source := tmp_path / to, "--to", to)
    assert {file.name for file in source.iterdir()} == {*beside, "model.safetensors"}
    assert all((source / name).read_bytes() == data for name, data in beside.items())


def test_a_config_can_be_supplied(llama, out):
    convert(MEGATRON, out, "--to", "safetensors", "--config", llama / "config.json")
    given = (llama / "config.json").read_text()
    assert (out / "config.json").read_text() == given.replace("bfloat16", "float32")
    assert "none.json" in convert(llama, out / "b", "--config", "none.json", status=1).stderr


def test_each_rank_gets_a_file_with_its_parts_and_all_that_is_whole(tmp_path, out):
    tensors = {"w": np.arange(20.0).reshape(4, 5), "norm": np.ones(3)}
    source = tmp_path / "in.safetensors"
    save_file(tensors, source)
    by_rank = ["--to", "safetensors", "--shard", "w=1", "--overwrite", "--ranks"]
    convert(source, out, *by_rank, 6)
    convert(source, out, *by_rank, 4)
    files = sorted(out.iterdir())
    assert [file.name for file in files] == [f"model-rank-{n}-part-0.safetensors" for n in range(4)]
    for rank, file in enumerate(files):
        held = load_file(file)
        assert np.array_equal(held["w"], tensors["w"][:, 2 * rank : 2 * rank + 2])
        assert np.array_equal(held["norm"], tensors["norm"])
    assert inspect("diff", source, out).stdout == "identical\n"

    convert(source, tmp_path / "other", *by_rank, 4)
    shutil.copy(tmp_path / "other" / files[3].name, out)
    assert "same export" in inspect("list", out, status=1).stderr
    files[3].unlink()
    assert "one of 4 files" in inspect("list", out, status=1).stderr
    save_file(tensors, files[0])
    assert "where they belong" in inspect("list", out, status=1).stderr


def test_there_is_a_progress_bar_on_a_terminal_and_none_in_a_pipe(llama, tmp_path):
    assert convert(llama, tmp_path / "a").stderr.count("\n") == 1
    ours, theirs = pty.openpty()
    command = [BIN / "ckpt-convert", llama, tmp_path / "b", "--ranks", "3000", "--shard", "*=0"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs), contextlib.suppress(OSError):
        os.close(theirs)
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert all(word in shown for word in [b"\r[", b"%", b"B/s", b" left", b"\r\x1b[Kwrote"]), shown


def test_a_file_name_of_a_format_that_is_not_written_is_a_wrong_call(llama, tmp_path):
    assert ".safetensors" in convert(llama, tmp_path / "model.pt", status=2).stderr


PICKLED = DATA / "torchsave-torch213-tied/pytorch_model.bin"


def test_the_trainer_of_transformers_gives_its_model_and_no_stray_file(llama, tmp_path, out):
    convert(MEGATRON, tmp_path / "run/checkpoint-1")
    step = tmp_path / "run/checkpoint-2"
    convert(llama, step / "pytorch_model_fsdp_0", "--to", "dcp")
    convert(MEGATRON, step / "optimizer_0", "--to", "dcp")
    for name in ["scheduler.pt", "data.pt"]:
        shutil.copy(PICKLED, step / name)
    for source in [step, step.parent]:
        assert "the model alone" in convert(source, out, "--overwrite").stderr
        assert inspect("diff", llama, out).stdout == "identical\n"
    (step / "pytorch_model_fsdp_0").rename(step / "policy")
    assert "such as 'policy'" in convert(step.parent, out, status=1).stderr


def test_verls_tracker_decides(llama, tmp_path, out):
    for step in [2, 3]:
        convert(llama, tmp_path / f"run/global_step_{step}")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("2")
    assert "global_step_2" in convert(tmp_path / "run", out).stderr


def test_the_usual_name_comes_before_a_stray_safetensors_file(llama, out):
    (llama / "model.safetensors.index.json").unlink()
    shutil.copy(PICKLED, llama)
    convert(llama, out)
    assert inspect("diff", PICKLED, out).stdout == "identical\n"


def test_an_export_leaves_no_rival_beside_itself(llama, out):
    out.mkdir()
    (out / "adapter_model.safetensors").touch()
    refused = convert(llama, out, "--to", "safetensors", "--overwrite", status=1)
    assert "which a whole model does not replace" in refused.stderr


def test_a_run_is_not_its_own_destination(llama, tmp_path):
    convert(llama, tmp_path / "run/step-1")
    refused = convert(tmp_path / "run", tmp_path / "run", "--overwrite", status=1)
    assert "never changed" in refused.stderr


def test_one_file_of_an_export_by_rank_is_shown_but_not_converted(llama, tmp_path, out):
    convert(llama, out, "--to", "safetensors", "--ranks", 2, "--shard", "*=0")
    file = (out / "model-rank-0-part-0.safetensors").rename(tmp_path / "a.safetensors")
    assert "one rank's parts" in inspect("list", file).stderr
    assert "one rank's parts" in convert(file, tmp_path / "b", status=1).stderr
