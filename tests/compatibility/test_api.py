"""Programs that were written against a release still work."""

import json
import re
from pathlib import Path

from ranks import on_ranks
from tools import BUILD, DATA, ROOT, build, convert, inspect, mpirun, run

import shardkeep

API = Path(__file__).parent / "api"


def test_the_cpp_program_builds_against_the_installed_package_and_runs(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    build(API, tmp_path / "user", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    assert mpirun(2, tmp_path / "user/api", tmp_path).stdout == "the whole API works\n"


def test_the_python_program_runs(tmp_path):
    from api.api import use_all

    assert on_ranks(2, use_all, tmp_path) == ["the whole API works"] * 2


def test_the_programs_leave_no_public_name_out():
    program = (API / "api.py").read_text()
    assert "use_calls(shardkeep," in program  # Which names the package `caller`.
    assert set(shardkeep.__all__) <= set(re.findall(r"(?:shardkeep|caller)\.(\w+)", program))

    used = set(re.findall(r"\w+", (API / "api.cc").read_text()))
    for header in (ROOT / "include/shardkeep").iterdir():
        code = re.sub(r"//.*| private:\n(.*\n)*?};", "", header.read_text())
        declared = re.findall(r"(?:struct|class) (\w+) [{:]|\b(k[A-Z]\w*)|\w[>&]? (\w+)\(", code)
        assert {"".join(name) for name in declared} - used <= {"constexpr", "operator"}, header


def test_the_tools_keep_their_flags_and_their_json(tmp_path):
    llama = DATA / "hf-llama-tiny"
    edits = [
        "--include",
        "model.*",
        "--exclude",
        "*norm*",
        "--rename",
        "^model=m",
        "--dtype",
        "f32",
    ]
    common = ["--memory", "64MiB", "--overwrite", "--no-mpi"]
    cut = ["--to", "shardkeep", "--ranks", "2", "--shard", "*=0", "--compress"]
    convert(llama, tmp_path / "a", *edits, *common, *cut)
    convert(tmp_path / "a", tmp_path / "b", "--to", "safetensors", "--max-file-size", "1MB")
    convert(tmp_path / "a", tmp_path / "c", "--to", "dcp", "--dry-run")
    mapped = ["--config", llama / "config.json", "--tp", "1", "--pp", "2", "--ep", "1"]
    convert(llama, tmp_path / "d", "--map", "hf-to-megatron", *mapped)
    convert(tmp_path / "d", tmp_path / "e.safetensors", "--map", "megatron-to-hf")
    inspect("verify", tmp_path / "a")
    inspect("diff", llama, tmp_path / "e.safetensors")
    inspect("diff", llama, tmp_path / "b", status=1)
    convert("--no-such-flag", status=2)
    for tool in (convert, inspect):
        assert shardkeep.__version__ in tool("--version").stdout
        assert "Usage" in tool("--help").stdout
    entry = json.loads(inspect("list", tmp_path / "a", "--json").stdout)["entries"][0]
    assert (entry["name"], entry["dtype"]) == ("m.embed_tokens.weight", "F32")
    assert entry["shape"] == [97, 32]
    pieces = [(piece["offset"], piece["extent"]) for piece in entry["pieces"]]
    assert pieces == [([0, 0], [49, 32]), ([49, 0], [48, 32])]
