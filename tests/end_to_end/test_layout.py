"""The source keeps the shape that docs/architecture.md gives it."""

import ast
import graphlib
import inspect
import re

import pytest
from tools import ROOT

import shardkeep

PACKAGE = ROOT / "src/python/shardkeep"
# Each public module or subpackage is the hook for a framework.
HOOKS = sorted(path.stem for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py"))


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
    layers = ["_torch", "_state", "_runtime"]
    for position, layer in enumerate(layers):
        for file in (PACKAGE / layer).glob("*.py"):
            used = set(re.findall(r"from shardkeep(?:\.| import )(\w+)", file.read_text()))
            assert used <= {"_core", "_errors", "_paths", "_wrappers", *layers[: position + 1]}, (
                file
            )


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names():
    """Of the package's own modules, and of all that they define or use as an attribute."""
    names = {path.stem for path in PACKAGE.iterdir()}
    for file in PACKAGE.rglob("*.py"):
        if file.relative_to(PACKAGE).parts[0].startswith("_"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    names.add(node.name)
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
                elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                    names.add(node.target.id)
    return set(filter(is_private, names))


def public_names_of_hooks():
    """Those in the `__all__` of each, which is read without importing its framework."""
    return {
        f"shardkeep.{file.parent.name}.{name}"
        for file in PACKAGE.glob("[!_]*/__init__.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        for name in ast.literal_eval(node.value)
    }


def private_uses(source, hook, private):
    """What `source` takes from the package that is not public. A hook's own modules are its own."""
    paths, attributes = [], set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(["shardkeep", hook][: 3 - node.level] * bool(node.level))
            module = ".".join(filter(None, [module, node.module]))
            paths += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths.append(ast.unparse(node))
            if ast.unparse(node.value) != "self":
                attributes.add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            paths.append(str(node.value))  # For import_module,
            attributes.add(node.value)  # or getattr.
    public = {*shardkeep.__all__, "__version__", hook}
    inner = {
        name
        for path in set(paths) - public_names_of_hooks()
        for name in re.findall(r"^shardkeep\.(\w+)", path)
    }
    return (inner - public) | (attributes & private)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_uses_only_the_public_api(hook):
    files, private = (
        [*PACKAGE.glob(f"{hook}.py"), *PACKAGE.glob(f"{hook}/**/*.py")],
        private_names(),
    )
    assert files
    for file in files:
        assert not private_uses(file.read_text(), hook, private), file


def test_each_way_to_a_private_name_is_noticed():
    private = private_names()
    assert "megatron" in HOOKS
    for source, name in {
        "import shardkeep._core": "_core",
        "from shardkeep import _core": "_core",
        "from shardkeep._runtime._calls import Calls": "_runtime",
        "from .._errors import Error": "_errors",
        "import shardkeep as other; other._paths.dotted": "_paths",
        "importlib.import_module('shardkeep._state')": "_state",
        "shardkeep.default_checkpointer()._calls": "_calls",
        "self._saving._pending": "_pending",
        "from shardkeep.accelerate import _steps": "accelerate",
        "from shardkeep.accelerate._steps import Steps": "accelerate",
        "import shardkeep.accelerate as other; other._steps": "accelerate",
        "getattr(opaque, '_stored')": "_stored",
    }.items():
        assert private_uses(source, "megatron", private) == {name}, source
    allowed = "from shardkeep.megatron._load import load; from . import _save; tensor._base"
    assert not private_uses(allowed, "megatron", private)
    assert not private_uses("from shardkeep.accelerate import Steps", "megatron", private)


def test_every_public_name_has_a_docstring():
    for name in set(shardkeep.__all__) - {"SINGLE_PROCESS"}:
        item = getattr(shardkeep, name)
        assert not (item.__doc__ or f"{name}(").startswith(f"{name}("), name  # As dataclass makes.
        for inner, method in vars(item).items():
            if inspect.isfunction(method) and not inner.startswith("_"):
                assert method.__doc__, f"{name}.{inner}"


def test_the_public_headers_need_only_the_standard_library():
    for header in (ROOT / "include/shardkeep").iterdir():
        included = set(re.findall(r'#include [<"](.*)[>"]', header.read_text()))
        foreign = {name for name in included if "." in name and not name.startswith("shardkeep/")}
        assert foreign == ({"mpi.h"} if header.name == "mpi.h" else set()), header
