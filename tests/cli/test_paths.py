"""Paths on a command line that are not those of local folders."""

import os

from tools import convert, inspect


def test_a_url_is_refused_and_makes_no_folder(llama, tmp_path):
    before = os.listdir(tmp_path)
    for paths in [(llama, "gs://bucket/model"), ("gs://bucket/model", "out")]:
        assert "is a URL" in convert(*paths, cwd=tmp_path, status=1).stderr
    assert "is a URL" in inspect("list", "gs://bucket/model", status=1).stderr
    assert os.listdir(tmp_path) == before


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    convert(llama, "~/first", cwd=tmp_path)
    convert("~/first", "~/second", cwd=tmp_path)
    assert inspect("diff", "~/first", tmp_path / "home/second").stdout == "identical\n"
