"""Sphinx's configuration. The built package must be importable, and its tools on the path."""

import os
import subprocess
from pathlib import Path

from sphinx.application import Sphinx

project = "Shardkeep"
extensions = [
    "breathe",
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinxcontrib.programoutput",
]
source_suffix = {".md": "markdown", ".myst": "markdown", ".rst": "restructuredtext"}
myst_heading_anchors = 3
default_role = "code"

html_theme = "furo"
html_title = project
html_show_copyright = False

napoleon_use_ivar = True  # Otherwise the fields of a dataclass would be defined twice.
autodoc_member_order = "bysource"
# These take longer to import than the site to build. The hook checks torchtitan's own version.
autodoc_mock_imports = [
    "accelerate",
    "lightning",
    "megatron",
    "torch",
    "torchtitan._torch_compat",
    "torchtitan.components",
    "torchtitan.tools",
    "transformers",
]

breathe_default_project = "shardkeep"


def run_doxygen(app: Sphinx) -> None:
    output = Path(app.doctreedir) / "doxygen"
    output.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"DOXYGEN_OUTPUT": str(output)}
    subprocess.run(["doxygen"], cwd=app.confdir, env=environment, check=True)
    app.config.breathe_projects = {"shardkeep": str(output / "xml")}


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", run_doxygen)
