"""Runs the built programs, and reads and writes files with the reference safetensors library."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import safetensors

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
BUILD = Path(os.environ.get("SHARDKEEP_BUILD", ROOT / "build/release"))
BIN = BUILD / "bin"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardkeep"


def run(*command, status=0, **options):
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr, done.stderr
    assert "runtime error" not in done.stderr, done.stderr
    return done


def convert(*arguments, **options):
    return run(BIN / "ckpt-convert", *arguments, **options)


def inspect(*arguments, **options):
    return run(BIN / "ckpt-inspect", *arguments, **options)


def mpirun(ranks, *command):
    return run(ROOT / "scripts/mpirun", ranks, *command)


def build(source, folder, *options):
    """Builds a user's project. It is copied beside `folder`, so that ccache knows its files."""
    if not source.is_relative_to(folder.parent):
        source = shutil.copytree(source, folder.parent / "source")
    cached = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(folder.parent)}
    run("cmake", "-S", source, "-B", folder, "-GNinja", *options, env=os.environ | cached)
    run("cmake", "--build", folder, "--parallel", os.cpu_count(), env=os.environ | cached)


def entries(path):
    return {e["name"]: e for e in json.loads(inspect("list", "--json", path).stdout)["entries"]}


def read(path):
    """Name to (dtype, shape, bytes), for a file or for all the files of a folder."""
    tensors = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            assert name not in tensors
            tensors[name] = (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
    assert tensors
    return tensors


def write_raw(path, header, data=b""):
    """For files that the reference library would not write."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def peak_mebibytes(*arguments):
    """Of ckpt-convert's resident memory."""
    return int(run("time", "-f", "%M", BIN / "ckpt-convert", *arguments).stderr.split()[-1]) / 1024


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
