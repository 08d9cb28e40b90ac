"""The manual builds as a site with no broken link, and its reference has the public names."""

import os
import re
import sys

import pytest
from sphinx.util.inventory import InventoryFile
from tools import BIN, ROOT, run

import shardkeep


def sphinx(source, output, *options, **expected):
    command = [sys.executable, "-m", "sphinx", "--fail-on-warning", "--quiet", *options]
    path = f"{BIN}:{os.environ['PATH']}"
    return run(*command, source, output, env=os.environ | {"PATH": path}, **expected)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    sphinx(ROOT / "docs", folder)
    return folder


@pytest.fixture(scope="module")
def documented(site):
    inventory = InventoryFile.loads((site / "objects.inv").read_bytes(), uri="")
    return {name for names in inventory.data.values() for name in names}


def test_the_reference_has_every_python_name(documented):
    assert {f"shardkeep.{name}" for name in shardkeep.__all__} <= documented
    assert {"shardkeep.Manager.restore", "shardkeep.torchtitan.CheckpointManager"} <= documented
    for hook in "accelerate", "dcp", "lightning", "megatron", "transformers":
        assert f"shardkeep.{hook}.install" in documented


def test_the_reference_has_every_cpp_type(documented):
    headers = "".join(file.read_text() for file in (ROOT / "include/shardkeep").iterdir())
    types = re.findall(r"^(?:class|struct|enum class) (?:\S+\] )?(\w+) [:{]", headers, re.MULTILINE)
    assert "Saving" in types
    assert set(types) <= {name.split("::")[-1] for name in documented if "::" in name}
    assert {"shardkeep::Checkpointer::save", "shardkeep::mpi::communicator"} <= documented


@pytest.mark.parametrize(
    ("page", "words"),
    [("python", "check_replicas"), ("cpp", "durable on return"), ("tools", "--max-file-size")],
)
def test_the_reference_has_the_comments_and_the_help(site, page, words):
    assert words in (site / f"reference/{page}.html").read_text()


def test_a_broken_link_fails_the_build(tmp_path):
    (tmp_path / "index.md").write_text("# Page\n\n[a](absent.md) [b](index.md#nowhere)\n")
    done = sphinx(tmp_path, tmp_path / "site", "--conf-dir", ROOT / "docs", status=1)
    assert "absent" in done.stderr
    assert "nowhere" in done.stderr
