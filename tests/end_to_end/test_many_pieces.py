"""The tools read a checkpoint of many ranks about once, however small its pieces are."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tools import convert, inspect, peak_mebibytes, read


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    """Its footers alone are over 7 MiB."""
    folder = tmp_path_factory.mktemp("pieces")
    numbers = np.random.default_rng(0).normal(size=(400, 256, 2))
    save_file({f"w{i:03}": rows for i, rows in enumerate(numbers)}, folder / "whole.safetensors")
    convert(folder / "whole.safetensors", folder / "cut", "--ranks", 256, "--shard", "*=0")
    return folder / "cut"


def times_read(folder, work):
    """How often the programs that `work` runs read the bytes of `folder`."""

    def bytes_read():  # It includes the children that have ended.
        return int(Path("/proc/self/io").read_text().split()[1])

    before = bytes_read()
    work()
    return (bytes_read() - before) / sum(file.stat().st_size for file in folder.iterdir())


def test_verify_reads_the_bytes_about_once(cut):
    assert 0.9 < times_read(cut, lambda: inspect("verify", cut)) <= 2


def test_diff_reads_each_side_about_once(cut):
    assert 0.9 < times_read(cut, lambda: inspect("diff", cut, cut)) / 2 <= 2


@pytest.mark.parametrize(
    "options", [[], ["--to", "safetensors"], ["--to", "safetensors", "--max-file-size", "40KB"]]
)
def test_a_conversion_reads_the_bytes_about_once_in_the_least_memory(cut, path, options):
    def work():
        assert peak_mebibytes(cut, path, "--memory", "8MiB", *options) <= 8 + 32

    assert 0.9 < times_read(cut, work) <= 2
    if options:
        assert read(path) == read(cut.parent / "whole.safetensors")


def test_verify_finds_damage_in_the_first_and_the_last_of_many_files(cut, tmp_path):
    copy = shutil.copytree(cut, tmp_path / "copy")
    for rank, position in [(0, 0), (255, 0), (255, 16)]:
        [file] = [file for file in copy.glob("data-*") if int(file.name.split("-")[-1]) == rank]
        data = bytearray(file.read_bytes())
        data[position] ^= 1
        file.write_bytes(data)
    assert "damaged: 2 of 400 keys" in inspect("verify", copy, status=1).stdout
