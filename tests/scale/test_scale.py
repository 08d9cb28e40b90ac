"""The bounds on metadata, on simulated ranks, and the simulation against real ones."""

import json
import re
import tempfile
from pathlib import Path

import gloo_counts
import pytest
from tools import BIN, ROOT, mpirun, run

MIB = 1 << 20
SCALE = BIN / "bench-scale"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:  # The files are sparse, and huge.
        yield Path(name)


def rows_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def simulate(ranks, *arguments):
    return rows_of(run(SCALE, *arguments, "--simulate", ranks))


def check_bounds(row):
    assert row["memory"]["most"] <= 8 * MIB
    assert row["memory"]["rank_0"] <= row["memory"]["most_of_others"]
    assert row["peers"]["most"] <= 128
    assert row["files"]["most"] <= 64


def check_saves(first, repeated):
    for row in first, repeated:
        check_bounds(row)
        assert 0 < row["moved_bytes"] - row["state_bytes"] < 2600 * row["ranks"], "only the values"
        assert row["most_over_share"] <= 1.1
        assert row["commit_bytes"]["most"] < MIB
    assert repeated["plan_bytes"]["most"] < 4096


def test_fsdp_on_1024_ranks_has_an_index_of_under_200_kb(folder):
    first, repeated = simulate(1024, "save", "fsdp", folder / "a")
    check_saves(first, repeated)
    assert first["index_bytes"] < 200_000


def test_the_index_of_replicated_keys_is_much_the_same_with_2_writers_and_with_512(folder):
    few, _ = simulate(2, "save", "dp", folder / "few")
    many, repeated = simulate(512, "save", "dp", folder / "many")
    check_saves(many, repeated)
    assert many["index_bytes"] <= 2 * few["index_bytes"]


@pytest.mark.parametrize(("workload", "ranks"), [("dp", 128), ("llama", 512), ("moe", 128)])
def test_saves_and_loads_keep_their_bounds(workload, ranks, folder):
    check_saves(*simulate(ranks, "save", workload, folder / "a"))
    check_bounds(*simulate(ranks // 2, "load", workload, folder / "a"))


def test_ranks_read_only_their_part_of_a_converted_checkpoint_of_terabytes(folder):
    simulate(8, "save", "llama", folder / "a")
    run(SCALE, "convert", "llama", folder / "a", folder / "one")
    check_bounds(*simulate(256, "load", "llama", folder / "one"))


@pytest.mark.parametrize(
    ("workload", "ranks", "launcher"),
    [("dp", 8, "tests/scale/two-hosts"), ("fsdp", 64, "scripts/mpirun")],
)
def test_the_simulation_counts_what_real_ranks_do(workload, ranks, launcher, folder):
    for action in "save", "load":
        arguments = [action, workload, "--each-rank"]
        real = rows_of(run(ROOT / launcher, ranks, SCALE, *arguments, folder / "real"))
        simulated = simulate(ranks, *arguments, folder / "fake")
        assert len(real) == len(simulated) > 0
        for one, other in zip(real, simulated, strict=True):
            assert one["hosts"] == (2 if "two-hosts" in launcher else 1)
            for figure in "messages", "peers", "files":
                assert one[figure] == other[figure]
            # Checksums are sent in as few bytes as they fit, and some depend on the save's id.
            sent, expected = one["message_bytes"]["ranks"], other["message_bytes"]["ranks"]
            assert sent == pytest.approx(expected, abs=16)
            held, expected = one["memory"]["ranks"], other["memory"]["ranks"]
            assert held == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("ranks", [4, 11, 32])
def test_real_python_ranks_keep_their_bounds_and_send_what_simulated_ones_do(ranks, folder):
    doublings = (ranks - 1).bit_length()
    rows = gloo_counts.count(ranks)
    for row in rows:
        assert row["sockets"] <= 2 * doublings + 1
        assert row["store operations"] <= 8 * doublings + 25
        assert len(row["repeated save"]) <= 100 + 8 * doublings
    seconds, messages = (max(row["idle"][i] for row in rows) for i in (0, 1))
    assert 0 < messages <= 6 * (seconds + 3)

    for simulated in simulate(ranks, "save", "small", folder / "a", "--python", "--each-rank"):
        for row, numbers in zip(rows, simulated["traces"], strict=True):
            senders, receivers, lengths = zip(*row[simulated["call"]], strict=True)
            assert (list(senders), list(receivers)) == (numbers[0::3], numbers[1::3])
            assert list(lengths) == pytest.approx(numbers[2::3], abs=16)


def test_1024_simulated_python_ranks_keep_their_bounds(folder):
    first, repeated = simulate(1024, "save", "llama", folder / "a", "--python")
    assert max(first["peers"]["most"], repeated["peers"]["most"]) <= 20
    assert max(first["memory"]["most"], repeated["memory"]["most"]) <= 2 * MIB
    assert repeated["messages"]["most"] <= 400


def test_a_local_tier_keeps_the_bounds_of_a_rank(folder):
    for action in "save", "load":
        for row in simulate(256, action, "small", folder, "--python", "--tiered"):
            check_bounds(row)
            assert row["peers"]["most"] <= 17
            assert row["message_bytes"]["most"] <= 3 * row["message_bytes"]["median"]
    assert row["call"] == "restore"


def test_rank_0_of_64_real_ranks_takes_no_more_memory_than_the_others(tmp_path):
    report = mpirun(64, BIN / "bench-ranks", tmp_path, 2).stdout
    first, median = re.search(r"rank 0: ([\d.]+) MiB; the median rank: ([\d.]+)", report).groups()
    assert abs(float(first) - float(median)) <= 4
