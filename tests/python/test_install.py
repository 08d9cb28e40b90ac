"""The package as pip installs it, each time into a new environment outside the checkout."""

import os
import re
import sys
import sysconfig

import nanobind
from tools import DATA, ROOT, run

PIP = [sys.executable, "-m", "pip"]
USE = """
import sys, numpy, shardkeep
assert shardkeep.__file__.startswith(sys.prefix)
shardkeep.save({"w": numpy.arange(6.0), "step": 3}, "saved", overwrite=True)
state = {"w": numpy.zeros(6), "step": 0}
shardkeep.load(state, "saved")
tensor = shardkeep.read("llama")["model.norm.weight"] if sys.argv[1:] else state["w"]
print(shardkeep.__version__, state["w"].sum(), state["step"], type(tensor).__name__)
"""


def clean_environment():
    """pip puts its own nanobind in a new place each time, where ccache would not know it."""
    kept = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    return kept | {"CMAKE_ARGS": f"-Dnanobind_DIR={nanobind.cmake_dir()}"}


def install_and_use(folder, source, **variables):
    options = {"cwd": folder, "env": clean_environment() | variables}
    tools = folder / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", **options)
    run(*PIP, "--python", tools / "python", "install", source, **options)

    version = run(tools / "ckpt-convert", "--version", **options).stdout.split()[1]
    assert run(tools / "python", "-c", USE, **options).stdout == f"{version} 15.0 3 ndarray\n"
    assert "F64" in run(tools / "ckpt-inspect", "list", "saved", **options).stdout
    run(tools / "ckpt-convert", DATA / "hf-llama-tiny", "llama", "--ranks", 2, **options)
    run(tools / "ckpt-inspect", "diff", DATA / "hf-llama-tiny", "llama", **options)

    # PyTorch is gigabytes, so it is borrowed.
    [packages] = folder.glob("venv/lib/python*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert run(tools / "python", "-c", USE, "torch", **options).stdout.endswith("Tensor\n")

    assert {"py.typed", "_core.pyi"} <= set(os.listdir(packages / "shardkeep"))
    [core] = packages.glob("shardkeep/_core*.so")
    assert b"libcuda.so.1" in core.read_bytes()
    linked = run("ldd", core).stdout
    assert not any(name in linked for name in ["libtorch", "libc10", "libmpi", "libcuda"])
    return linked


def test_a_wheel_installs_and_brings_its_own_libraries(tmp_path):
    run(ROOT / "scripts/wheel", tmp_path / "dist", env=clean_environment())
    [wheel] = (tmp_path / "dist").iterdir()
    linked = install_and_use(tmp_path, wheel)
    for line in linked.splitlines():
        if any(name in line for name in ["libfmt", "libhwy", "libxxhash"]):
            assert "shardkeep.libs" in line


def test_the_git_url_installs(tmp_path):
    # With the same relative paths as the main build, ccache has most of the objects.
    cached = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "SKBUILD_BUILD_DIR": "build/wheel"}
    cached["CXX"] = os.environ.get("CXX", "c++")
    places = {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
    install_and_use(tmp_path, f"git+file://{ROOT}", **cached, **places)


def test_missing_libraries_stop_pip_with_the_one_command_that_installs_all(tmp_path):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"
    command = [*PIP, "install", "--target", tmp_path, ROOT]
    shown = run(*command, status=1, env=clean_environment() | {"CMAKE_ARGS": hidden}).stderr
    assert "Shardkeep cannot be built without: fmt 9, CLI11 2." in shown
    assert "Building CXX" not in shown
    [packages] = re.findall(r"sudo apt install (.*)", shown)
    assert {"g++", "libfmt-dev", "libcli11-dev", "python3-dev"} <= set(packages.split())
    listing = "source scripts/setup.sh; packages_for wheel 2"
    assert set(packages.split()) < set(run("bash", "-c", listing, cwd=ROOT).stdout.split())
