"""The C++ side on real servers: the conformance suite, both tools, and killed MPI ranks."""

import os
import random
import signal

import pytest
import stores
from proxy import error_reply
from tools import BIN, DATA, ROOT, convert, inspect, mpirun, read, run, snapshot, write_raw

on_both = pytest.mark.parametrize("server", stores.PORTS)
LLAMA = DATA / "hf-llama-tiny"


@on_both
def test_the_conformance_suite(folder):
    named = os.environ | {"SHARDKEEP_TEST_BUCKET": folder / "suite"}
    shown = run(BIN / "storage_tests", "--gtest_filter=Bucket/*", env=named).stdout
    assert "[  PASSED  ] 10 tests" in shown
    assert folder.uploads() == []


@pytest.mark.parametrize(
    "name",
    [
        "dcp-torch213-2rank-mixed",
        "dcp-torch213-2rank-zstd",
        "hf-llama-tiny",
        "megatron-moe-ep2/ckpt",
        "torchsave-torch213-tied/pytorch_model.bin",
    ],
)
def test_a_foreign_checkpoint_is_read_where_it_lies(folder, name):
    folder.upload(DATA / name.partition("/")[0], name.partition("/")[0])
    assert inspect("list", folder / name).stdout == inspect("list", DATA / name).stdout
    convert(folder / name, folder / "native", "--ranks", 2)
    inspect("diff", DATA / name, folder / "native")
    assert inspect("verify", folder / "native").stdout.startswith("ok")


@on_both
@pytest.mark.parametrize(
    "form",
    [["--to", "dcp", "--ranks", 2], ["--to", "safetensors", "--max-file-size", "30KB"], []],
    ids=["dcp", "safetensors", "shardkeep"],
)
def test_an_export_to_a_bucket_is_that_to_a_folder_and_is_replaced_only_on_request(
    folder, form, tmp_path
):
    convert(LLAMA, folder / "out", *form, "--dtype", "f16")
    assert "overwrite" in convert(LLAMA, folder / "out", *form, status=1).stderr
    convert(LLAMA, folder / "out", *form, "--overwrite")
    convert(LLAMA, tmp_path / "direct", *form)
    copied = folder.download("out", tmp_path / "copied")
    inspect("diff", LLAMA, copied)
    assert len(snapshot(copied)) == len(snapshot(tmp_path / "direct"))
    assert (copied / "config.json").read_bytes() == (LLAMA / "config.json").read_bytes()


def test_a_large_file_is_sent_in_equal_parts_and_copied_within_the_store(folder, proxy, tmp_path):
    data = random.Random(1).randbytes(70 << 20)
    header = {"w": {"dtype": "U8", "shape": [70, 1 << 20], "data_offsets": [0, len(data)]}}
    convert(write_raw(tmp_path / "w.safetensors", header, data), folder / "a")
    sizes = {int(r.query["partNumber"]): r.body_bytes for r in proxy.log if "partNumber" in r.query}
    assert [sizes[number] for number in range(1, len(sizes))] == [8 << 20] * 8

    proxy.take_log()
    convert(folder / "a", folder / "b", "--rename", "w=v")
    assert sum(request.body_bytes for request in proxy.take_log()) < 10_000
    unknown = error_reply(501, "NotImplemented")  # As Google's store copies no part.
    proxy.rule = lambda request: unknown if "x-amz-copy-source-range" in request.headers else None
    convert(folder / "b", folder / "c/model.safetensors")
    assert len([r for r in proxy.log if r.method == "GET"]) < 100
    assert read(folder.download("c", tmp_path / "c"))["v"][2] == data
    assert folder.uploads() == []


def test_a_run_in_a_bucket_gives_its_latest_step_and_is_never_the_destination(folder):
    convert(LLAMA, folder / "run/step-2", "--include", "lm_head.*")
    convert(LLAMA, folder / "run/step-10")
    inspect("diff", folder / "run", LLAMA)
    shown = convert(folder / "run/step-2", folder / "run//step-2/", "--overwrite", status=1).stderr
    assert "a source is never changed" in shown


@on_both
def test_a_run_that_is_killed_at_random_resumes_whole_and_leaves_nothing(
    folder, tmp_path, monkeypatch
):
    log = tmp_path / "log"
    monkeypatch.setenv("VICTIM_LOG", str(log))
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")
    chance = random.Random(int(os.environ.get("SHARDKEEP_TEST_SEED", 1)))
    newest = cut_short = 0
    for _ in range(int(os.environ.get("SHARDKEEP_KILLS", 6))):
        ranks = chance.randint(1, 3)
        blow = [int(signal.SIGKILL), chance.randrange(600_000), chance.randrange(-1, ranks)]
        victim = [ROOT / "scripts/mpirun", ranks, BIN / "victim", folder / "run", 10**6]
        run(*victim, *blow, status=128 + signal.SIGKILL)
        lines = [
            line.split() for line in log.read_text().splitlines() if "lost contact" not in line
        ]
        log.unlink()
        assert [line[0] for line in lines] == ["resumed"] + ["committed"] * (len(lines) - 1)
        assert int(lines[0][1]) in (newest, newest + 1)
        newest = int(lines[-1][1])
        cut_short += any("/claim-" in name for name in folder.names())
    mpirun(3, BIN / "victim", folder / "run", 2)
    assert int(log.read_text().split()[1]) in (newest, newest + 1)
    ids = {name.split("-")[2] for name in folder.names() if not name.endswith("manifest")}
    assert len(ids) == 1
    assert inspect("verify", folder / "run").stdout.startswith("ok")
    assert cut_short > 0
