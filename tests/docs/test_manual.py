"""The manual's samples work, and its links lead somewhere. tests/megatron runs Megatron's."""

import argparse
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from manual import PAGES, samples
from tools import BIN, BUILD, DATA, ROOT, build, convert, run

TOOL_PAGES = ["README.md", "docs/tools.md", "docs/megatron.md"]
PYTHON_PAGES = ["README.md", "docs/pytorch.md", "docs/other-formats.md"]


def pages_with(language, word=""):
    found = [page for page in PAGES if any(word in text for text in samples(page, language))]
    return {str(page.relative_to(ROOT)) for page in found}


def test_no_sample_is_left_out():
    languages = {name for page in PAGES for name in re.findall(r"```(\w+)", page.read_text())}
    assert languages == {"cmake", "cpp", "python", "sh"}
    assert pages_with("python") == {*PYTHON_PAGES, "docs/megatron.md"}
    assert pages_with("sh", "\nckpt-") == set(TOOL_PAGES)


def test_the_cpp_samples_compile_and_link_by_the_cmake_sample(tmp_path):
    includes, bodies = [], []
    for number, text in enumerate(text for page in PAGES for text in samples(page, "cpp")):
        includes += re.findall(r"#include.*", text)
        body = re.sub(r"#include.*", "", text)
        bodies.append(f"struct S{number} : Surroundings {{ void run(); }};")
        bodies.append(f"void S{number}::run() {{\n{body}}}")
    assert len(bodies) > 20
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


@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_the_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"w": torch.ones(2), "args": argparse.Namespace(num_layers=2)}, "checkpoint.pt")
    model = torch.nn.Linear(2, 2)
    given = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 1000}
    assert samples(page, "python")
    exec("\n".join(samples(page, "python")), given)


def make_sources(folder, page):
    """Small checkpoints with the names that the page gives them."""
    llama = DATA / "hf-llama-tiny"
    megatron_run = folder / ("run" if page == "docs/megatron.md" else "megatron-run")
    convert(llama, megatron_run / "iter_0001000", "--map", "hf-to-megatron")
    (megatron_run / "latest_checkpointed_iteration.txt").write_text("1000")
    if not (folder / "run").exists():
        convert(llama, folder / "run/step-1000")
    shutil.copy(llama / "config.json", folder)
    sizes = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
    transformers.GPT2Model(transformers.GPT2Config(**sizes)).save_pretrained(folder / "gpt2")
    qwen = transformers.Qwen3Config(**sizes, num_key_value_heads=2, intermediate_size=32)
    transformers.Qwen3ForCausalLM(qwen).save_pretrained(folder / "Qwen3-8B")


@pytest.mark.parametrize("page", TOOL_PAGES)
def test_the_tools_samples_run(page, tmp_path):
    make_sources(tmp_path, page)
    [commands] = [text for text in samples(page, "sh") if "\nckpt-" in text]
    launcher = f'mpirun() {{ {ROOT}/scripts/mpirun "${{@:2}}"; }}\n'
    path = f"{BIN}:{os.environ['PATH']}"
    run("bash", "-ec", launcher + commands, cwd=tmp_path, env=os.environ | {"PATH": path})


def test_the_other_commands_parse_and_name_what_exists():
    """They install, build or measure, as the tests of the package and the benchmarks do."""
    commands = "".join(text for page in PAGES for text in samples(page, "sh"))
    run("bash", "-n", input=commands)
    for name in re.findall(r"(?<![\w/])(?:scripts|benchmarks|tests)/[\w./-]+", commands):
        assert (ROOT / name).exists(), name
    for name in re.findall(r"build/\w+/bin/((?:bench|ckpt)-\w+|\w+_tests)", commands):
        assert (BIN / name).exists(), name
    installed = set(re.findall(r"[\w+.-]+", (ROOT / "scripts/setup.sh").read_text()))
    [packages] = re.findall(r"apt install (.*)", commands.replace("\\\n", ""))
    assert set(packages.split()) <= installed


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()
