"""Real MPI ranks that are killed, stopped or out of space."""

import os
import random
import signal

import pytest
from tools import BIN, ROOT, inspect, mpirun, run

VICTIM = BIN / "victim"
MPIRUN = ROOT / "scripts/mpirun"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")
    return tmp_path / "run"


def take_log(root):
    path = root.with_suffix(".log")
    lines = [line.split(" ", 1) for line in path.read_text().splitlines()]
    path.unlink()
    return lines


def test_a_run_that_is_killed_at_random_resumes_whole_and_loses_no_commit(root):
    kills = int(os.environ.get("SHARDKEEP_KILLS", 12))
    chance = random.Random(int(os.environ.get("SHARDKEEP_TEST_SEED", 1)))
    newest = cut_short = 0
    for _ in range(kills):
        ranks = chance.randint(1, 4)
        blow = [int(signal.SIGKILL), chance.randrange(150_000), chance.randrange(-1, ranks)]
        run(MPIRUN, ranks, VICTIM, root, 10**6, *blow, status=128 + signal.SIGKILL)
        log = [line for line in take_log(root) if "lost contact" not in line[1]]
        assert [word for word, _ in log] == ["resumed"] + ["committed"] * (len(log) - 1)
        assert int(log[0][1]) in (newest, newest + 1)
        newest = int(log[-1][1])
        ids = {file.name.split("-")[1] for file in root.glob("*/*-*")}
        cut_short += len(ids) > 1
    mpirun(3, VICTIM, root, 2)
    assert int(take_log(root)[0][1]) in (newest, newest + 1)
    (only,) = root.iterdir()
    assert len({file.name.split("-")[1] for file in only.glob("*-*")}) == 1
    assert inspect("verify", only).stdout.startswith("ok")
    assert cut_short > 0
    print(f"{kills} kills, {newest} commits; {cut_short} left the files of more than one save")


def test_a_rank_that_stops_answering_is_an_error_and_not_a_hang(root):
    mpirun(3, VICTIM, root, 1)
    run(MPIRUN, 3, VICTIM, root, 10**6, int(signal.SIGSTOP), 50_000, 1, status=3)
    log = take_log(root)
    errors = [text for word, text in log if word == "error"]
    assert errors
    assert all("has not answered in" in text for text in errors)
    mpirun(2, VICTIM, root, 0)
    assert int(take_log(root)[0][1]) >= max(int(text) for word, text in log if word == "committed")


def test_a_full_file_system_fails_the_save_on_all_ranks_and_the_next_one_works(root):
    root.mkdir()
    script = """
        set -e
        mount -t tmpfs -o size=3m none "$1"
        "$2" 3 "$3" "$1" 1
        find "$1" | sort >"$1.before"
        if "$2" 3 "$3" "$1" 1; then exit 9; fi
        find "$1" | sort | diff "$1.before" -
        mount -t tmpfs -o remount,size=5m none "$1"
        "$2" 3 "$3" "$1" 1
    """
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    run("unshare", *as_root, "--mount", "bash", "-c", script, "bash", root, MPIRUN, VICTIM)
    log = take_log(root)
    errors = [text for word, text in log if word == "error"]
    assert errors == errors[:1] * 3
    assert "No space left on device" in errors[0]
    assert "step-1/data-" in errors[0]
    assert log[-2:] == [["resumed", "1"], ["committed", "2"]]
