"""ckpt-convert as several processes."""

import shutil

import pytest
from tools import BIN, DATA, ROOT, inspect, mpirun, run

SOURCE = DATA / "megatron-moe-ep2/ckpt"


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ([], "3 files"),
        (["--to", "dcp", "--ranks", 5, "--shard", "*=-1"], "5 files"),
        (["--to", "safetensors", "--max-file-size", "1GB"], "only 1 of the 3 processes"),
        (["--to", "safetensors", "--max-file-size", "30KB"], "files"),
    ],
)
def test_the_result_is_the_same_and_is_reported_once(tmp_path, arguments, files):
    shown = mpirun(3, BIN / "ckpt-convert", SOURCE, tmp_path / "many", *arguments).stderr
    assert shown.count("wrote") == 1
    assert files in shown
    run(BIN / "ckpt-convert", SOURCE, tmp_path / "one", *arguments)
    assert inspect("diff", tmp_path / "one", tmp_path / "many").stdout == "identical\n"


def test_an_error_is_reported_once(tmp_path):
    command = [BIN / "ckpt-convert", SOURCE, tmp_path / "out", "--include", "nothing"]
    assert run(ROOT / "scripts/mpirun", 3, *command, status=1).stderr.count("matches no key") == 1


def test_one_rank_of_a_job_can_convert_alone(tmp_path):
    script = f'[ "$OMPI_COMM_WORLD_RANK" != 0 ] || {BIN}/ckpt-convert --no-mpi "$0" "$1"'
    mpirun(2, "sh", "-c", script, SOURCE, tmp_path / "out")
    assert inspect("diff", SOURCE, tmp_path / "out").stdout == "identical\n"


def test_a_source_that_one_rank_cannot_find_stops_all(tmp_path):
    for rank, step in enumerate(["release", "7"]):
        shutil.copytree(SOURCE, tmp_path / f"{rank}/run/release")
        (tmp_path / f"{rank}/run/latest_checkpointed_iteration.txt").write_text(step)
    script = f'cd "$0/$OMPI_COMM_WORLD_RANK" && {BIN}/ckpt-convert run ../out'
    shown = run(ROOT / "scripts/mpirun", 2, "sh", "-c", script, tmp_path, status=1).stderr
    assert "which is not there" in shown
