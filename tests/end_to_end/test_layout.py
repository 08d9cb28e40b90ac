"""The source keeps the shape that docs/architecture.md gives it."""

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


def test_the_public_headers_need_only_the_standard_library():
    for header in (ROOT / "include/shardkeep").iterdir():
        included = set(re.findall(r'#include [<"](.*)[>"]', header.read_text()))
        foreign = {name for name in included if "." in name and not name.startswith("shardkeep/")}
        assert foreign == ({"mpi.h"} if header.name == "mpi.h" else set()), header
