"""The manual's samples work, and what it names and quotes exists."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from manual import PAGES, samples
from tools import BIN, BUILD, DATA, ROOT, build, convert, run

import shardkeep

# tests/python/test_recipes.py runs the Python of the first, and tests/megatron that of the second.
RUN_ELSEWHERE = {"fsdp2.md", "megatron.md"}


def python_of(page):
    return [] if page.name in RUN_ELSEWHERE else samples(page, "python")


def tool_commands_of(page):
    commands = [] if page.name == "s3.md" else samples(page, "sh")  # tests/s3 runs those.
    return [text for text in commands if re.search(r"\sckpt-", f" {text}")]


def test_no_sample_is_left_out():
    for page in PAGES:
        fences = re.findall(r"^(.*)```(.*)", page.read_text(), re.MULTILINE)
        assert {indent for indent, _ in fences} <= {""}, page
        known = {"cmake", "cpp", "python", "sh", "text", *["json"] * (page.name == "s3.md")}
        assert {language for _, language in fences[::2]} <= known


def test_the_fsdp2_guide_shows_the_program_that_is_tested():
    assert samples("docs/fsdp2.md", "python") == [(ROOT / "docs/examples/fsdp2.py").read_text()]


def test_the_cpp_samples_compile_and_link_by_the_cmake_sample(tmp_path):
    includes, bodies = [], []
    for number, text in enumerate(text for page in PAGES for text in samples(page, "cpp")):
        includes += re.findall(r"#include.*", text)
        body = re.sub(r"#include.*", "", text)
        bodies.append(f"struct S{number} : Surroundings {{ void run(); }};")
        bodies.append(f"void S{number}::run() {{\n{body}}}")
    assert bodies
    program = [*includes, '#include "surroundings.h"', *bodies, "int main() {}"]
    (tmp_path / "samples.cc").write_text("\n".join(program))
    shutil.copy(Path(__file__).with_name("surroundings.h"), tmp_path)
    [linking] = [text for page in PAGES for text in samples(page, "cmake")]
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(trainer CXX)\n"
        f"add_executable(trainer samples.cc)\n{linking}"
        "target_link_libraries(trainer PRIVATE shardkeep::nccl)"
    )
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    build(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")


def objects_of_the_quick_start():
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    return {"torch": torch, "shardkeep": shardkeep, "state": state, **state}


def make_sources(folder):
    """Small checkpoints with the names that the pages give them."""
    llama = shutil.copytree(DATA / "hf-llama-tiny", folder / "llama")
    shutil.copy(llama / "config.json", folder)
    shutil.copytree(DATA / "by-rank/deepspeed-zero3-2rank-fp32/run", folder / "deepspeed-run")
    convert(llama, folder / "run/step-1000")
    convert(llama, folder / "megatron-run/iter_0001000", "--map", "hf-to-megatron")
    (folder / "megatron-run/latest_checkpointed_iteration.txt").write_text("1000")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_of(page) or tool_commands_of(page)],
    ids=lambda page: page.name,
)
def test_the_python_and_the_tool_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {} if page.name == "quickstart.md" else objects_of_the_quick_start()
    try:
        exec("\n".join(python_of(page)), names)
    finally:
        names.clear()  # A Manager holds its signals for as long as it lives.
        for hook in re.findall(
            r"^shardkeep\.(\w+)\.install", "".join(python_of(page)), re.MULTILINE
        ):
            getattr(shardkeep, hook).uninstall()
    if commands := tool_commands_of(page):
        make_sources(tmp_path)
        launcher = f'mpirun() {{ {ROOT}/scripts/mpirun "${{@:2}}"; }}\n'
        path = f"{BIN}:{os.environ['PATH']}"
        run("bash", "-ec", launcher + "".join(commands), env=os.environ | {"PATH": path})


def test_the_other_commands_parse_and_name_built_programs():
    """They install, build or measure, as the tests of the package and the benchmarks do."""
    commands = "".join(text for page in PAGES for text in samples(page, "sh"))
    run("bash", "-n", input=commands)
    for name in re.findall(r"build/\w+/bin/((?:bench|ckpt)-\w+|\w+_tests)", commands):
        assert (BIN / name).exists(), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    text = page.read_text()
    folders = "benchmarks|docs|scripts|src|tests"
    for name in re.findall(rf"(?<![\w/])(?:{folders})/[\w./-]+", text):
        assert (ROOT / name.partition("NAME")[0]).exists(), name
    for name in re.findall(r"`((?!shardkeep/)\w+/[\w/]+\.(?:h|cc))`", text):
        assert (ROOT / name).exists() or (ROOT / "src" / name).exists(), name
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_the_messages_in_troubleshooting_are_in_the_source():
    kinds = {".cc", ".cmake", ".h", ".py"}
    files = [file for file in (ROOT / "src").rglob("*") if file.suffix in kinds]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(file.read_text() for file in files))
    entries = re.findall(r"^- (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert entries
    for entry in entries:
        messages = re.findall(r"`(.*?)`", entry)
        assert messages, entry
        for message in messages:
            pattern = r"\{[^}]*\},?".join(map(re.escape, message.split("…")))
            assert re.search(pattern, source), message


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 16_000
