"""The benchmarks run, on tiny states. Their times are not looked at."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from tools import BIN, CACHE, DATA, ROOT, mpirun, run


def test_the_benchmarks_on_mpi_run(tmp_path):
    assert "extra resident memory" in mpirun(2, BIN / "bench-memory", tmp_path, "0.01").stdout
    assert "of a core" in mpirun(2, BIN / "bench-async", tmp_path, "0.01").stdout
    assert "check alone" in mpirun(2, BIN / "bench-check", tmp_path, "0.01").stdout
    assert "read once" in mpirun(2, BIN / "bench-replicas", tmp_path, "0.01").stdout
    assert "the root: 0 bytes" in mpirun(4, BIN / "bench-tiers", tmp_path, "0.01").stdout


def test_the_inner_loops_run_on_random_and_on_given_weights():
    options = ["--benchmark_min_time=0", "--benchmark_format=json"]
    rows = json.loads(run(BIN / "bench-kernels", *options, DATA / "hf-llama-tiny").stdout)
    rows = {row["name"]: row for row in rows["benchmarks"]}
    assert not [name for name, row in rows.items() if row.get("error_occurred")]
    assert rows["compress/random/BF16/ours"]["size"] < rows["compress/random/BF16/zstd-1"]["size"]
    assert any(name.startswith("expand/checkpoint-1/") for name in rows)


def environment():
    paths = {"PYTHONPATH": f"{ROOT}/benchmarks:{os.environ['PYTHONPATH']}:{CACHE}/peers"}
    return os.environ | paths | {"PATH": f"{BIN}:{os.environ['PATH']}"}


def test_the_memory_of_each_conversion_is_measured(tmp_path):
    script = ROOT / "benchmarks/conversion_memory.py"
    assert run(sys.executable, script, tmp_path, 0.001, env=environment()).stdout.count("peak") == 6


def compare(folder, *options):
    places = ["--disk", folder, "--tmpfs", folder, "--out", folder / "out", "--rounds", "1"]
    run(sys.executable, "-m", "compare", *places, *options, env=environment())
    return json.loads((folder / "out.json").read_text())["rows"]


@pytest.fixture
def in_memory():
    """A race syncs its file system before each call, which on a disk waits for all other tests."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


def test_every_contender_runs_in_the_comparison(in_memory):
    rows = compare(in_memory, "--gib", "0.01", "--small-tensors", "20")
    saves = {row["contender"]: row for row in rows if row["scenario"] == "Save to disk"}
    assert {"Plain, buffered", "Shardkeep", "DCP, tuned", "safetensors", "Orbax"} <= saves.keys()
    for name in ["Shardkeep", "DCP", "safetensors", "Orbax, uncompressed", "torch_checkpointing"]:
        assert saves[name]["stored_bytes"] >= saves[name]["bytes"]
    assert {row["tensors"] for row in rows if row["scenario"].endswith("large tensors")} == {48}
    assert sum(row["contender"] == "shardkeep.dcp" for row in rows) == 3
    lora, dense = (row for row in rows if row["contender"] == "Incremental")
    assert lora["stored_bytes"] < lora["bytes"]
    assert dense["stored_bytes"] >= dense["bytes"]
    conversions = [row for row in rows if row["scenario"].startswith("Convert")]
    contenders = ["Plain cat", "Shardkeep", "DCP", "DCP, tuned"]
    assert [row["contender"] for row in conversions] == contenders * 2
    assert all(row["stored_bytes"] >= row["bytes"] for row in conversions)
    assert conversions[1]["extra_mib"] > 1
    assert "Warm load, axis 0 to 1" in (in_memory / "out.svg").read_text()
    assert sorted(path.name for path in in_memory.iterdir()) == ["out.json", "out.svg"]


def test_zero_to_fp32_and_ckpt_convert_write_the_same_amount(in_memory):
    rows = compare(in_memory, "--gib", "0.01", "--scenarios", "zero", "--contenders", "shardkeep")
    assert [row["contender"] for row in rows] == ["Plain cat", "Shardkeep", "zero_to_fp32.py"]
    assert all(1 <= row["stored_bytes"] / row["bytes"] < 1.01 for row in rows[1:])


def test_mlperfs_shapes_are_scaled_to_fit_on_any_number_of_ranks(tmp_path):
    options = ["--scenarios", "load", "--contenders", "plain", "shardkeep", "--ranks", "3"]
    rows = compare(tmp_path, "--mlperf", "llama3-8b", "--gib", "0.1", *options)
    assert {row["tensors"] for row in rows} == {4 * (32 * 9 + 3)}
    assert 0.1 <= rows[0]["bytes"] / 2**30 < 0.12
