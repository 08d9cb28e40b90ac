"""The source keeps the shape that docs/architecture.md gives it."""

import graphlib
import re

from tools import ROOT


def test_a_folder_uses_only_those_above_it():
    table = (ROOT / "docs/architecture.md").read_text().split("## Folders")[1].split("##")[0]
    folders = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert set(folders) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    for position, folder in enumerate(folders):
        for file in (ROOT / "src" / folder).rglob("*.[ch]*"):
            used = set(re.findall(r'#include "(\w+)/', file.read_text(errors="replace")))
            assert used <= {"shardkeep", *folders[: position + 1]}, file


def test_no_two_formats_use_each_other():
    uses = {
        folder.name: {
            used
            for file in folder.iterdir()
            for used in re.findall(r'#include "formats/(\w+)/', file.read_text())
        }
        - {folder.name}
        for folder in (ROOT / "src/formats").iterdir()
        if folder.is_dir()
    }
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(uses)


def test_a_subpackage_uses_only_those_below_it():
    package, layers = ROOT / "src/python/shardkeep", ["_torch", "_state", "_runtime"]
    for position, layer in enumerate(layers):
        for file in (package / layer).glob("*.py"):
            used = set(re.findall(r"from shardkeep(?:\.| import )(\w+)", file.read_text()))
            assert used <= {"_core", "_errors", "_paths", "_wrappers", *layers[: position + 1]}, (
                file
            )


def test_the_public_headers_need_only_the_standard_library():
    for header in (ROOT / "include/shardkeep").iterdir():
        included = set(re.findall(r'#include [<"](.*)[>"]', header.read_text()))
        foreign = {name for name in included if "." in name and not name.startswith("shardkeep/")}
        assert foreign == ({"mpi.h"} if header.name == "mpi.h" else set()), header
