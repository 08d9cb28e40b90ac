"""The manual's example works, and the benchmark runs. Its times are not looked at."""

import os
import sys

from manual import samples
from tools import BIN, DATA, ROOT, convert, inspect, run


def test_the_example_of_the_manual(folder):
    convert(DATA / "hf-llama-tiny", folder / "run/step-1000")
    commands = "".join(samples("docs/s3.md", "sh")).replace("s3://my-bucket/", folder / "")
    run("bash", "-ec", commands, env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"})
    inspect("diff", DATA / "hf-llama-tiny", folder / "model")


def test_the_benchmark_runs():
    paths = {"PYTHONPATH": f"{ROOT}/benchmarks:{os.environ['PYTHONPATH']}"}
    tiny = ["--gib", "0.01", "--small-tensors", "20", "--rounds", "1"]
    bench = [ROOT / "scripts/loopback", sys.executable, "-m", "compare.on_s3"]
    shown = run(*bench, *tiny, env=os.environ | paths).stdout
    assert shown.count("DCP through fsspec") == 2
    assert "To load 20 tensors" in shown
