"""The demo, and Shardkeep as an installed package."""

import os
import subprocess

from tools import BIN, BUILD, DATA, ROOT, build, mpirun, run


def test_the_demo_resumes_bit_identically():
    shown = run(ROOT / "scripts/demo", env=os.environ | {"SHARDKEEP_BIN": str(BIN)}).stdout
    losses = [float(line.split()[4]) for line in shown.splitlines() if "  loss " in line]
    assert "bit-identical" in shown
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 3


def test_an_outside_project_finds_the_package_and_its_mpi_component(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    build(ROOT / "docs/examples", tmp_path / "user", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    shown = run(tmp_path / "user/example-quickstart", tmp_path / "a").stdout
    assert shown == "step 1000, rows 2 and 3: 4 5 6 7\n"
    mpirun(2, tmp_path / "user/example-reshard", tmp_path / "a", tmp_path / "b")
    run(tmp_path / "prefix/bin/ckpt-inspect", "diff", tmp_path / "a", tmp_path / "b")


def test_cpack_makes_a_package_that_works_wherever_it_is_unpacked(tmp_path):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path, "-G", "TGZ;DEB")
    assert len(list(tmp_path.glob("shardkeep_*.deb"))) == 1
    [archive] = tmp_path.glob("shardkeep-*.tar.gz")
    run("tar", "-xf", archive, "-C", tmp_path)
    prefix = tmp_path / archive.name.removesuffix(".tar.gz")
    assert "ok" in run(prefix / "bin/ckpt-inspect", "verify", DATA / "hf-llama-tiny").stdout
    build(ROOT / "tests/end_to_end/bare", tmp_path / "user", f"-DCMAKE_PREFIX_PATH={prefix}")


def test_a_build_without_cuda_or_mpi_works_and_says_what_it_lacks(tmp_path):
    parts = ["CUDA", "MPI", "S3", "TOOLS", "PYTHON", "EXAMPLES", "TESTS"]
    off = [f"-DSHARDKEEP_{part}=OFF" for part in parts]
    run("cmake", "-S", ROOT, "-B", BUILD.parent / "bare", "--preset=release", *off)
    run("cmake", "--build", BUILD.parent / "bare", "--parallel", os.cpu_count())
    run("cmake", "--install", BUILD.parent / "bare", "--prefix", tmp_path / "prefix")
    build(
        ROOT / "tests/end_to_end/bare", tmp_path / "user", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"
    )
    shown = run(tmp_path / "user/device_view", tmp_path / "checkpoint").stdout
    assert "'w'" in shown
    assert "built without CUDA" in shown


def test_a_job_that_is_terminated_saves_and_the_next_carries_on(tmp_path):
    command = [BIN / "example-resume", tmp_path, str(10**9)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "from step 0\n"
        job.terminate()
        step = int(job.stdout.read().split()[2].rstrip(","))
    assert job.returncode == 0
    last = step + 3000
    shown = run(BIN / "example-resume", tmp_path, last).stdout
    assert shown == f"from step {step}\nto step {last}, sum {last * (last + 1) // 2}\n"
    assert len(list(tmp_path.iterdir())) == 2


def test_the_trainers_cuda_form_saves_and_resumes_as_its_host_form_does(tmp_path):
    shown = []
    for name in ["example-train", "train_on_simulator"]:
        first = mpirun(4, BIN / name, 2, 30, tmp_path / name / "a").stdout
        second = mpirun(3, BIN / name, 3, 10, tmp_path / name / "b", tmp_path / name / "a").stdout
        shown.append(first + second)
    assert shown[0] == shown[1]
    run(
        BIN / "ckpt-inspect",
        "diff",
        tmp_path / "example-train/b",
        tmp_path / "train_on_simulator/b",
    )


def test_the_gpu_script_runs_from_a_packed_folder(tmp_path):
    run(ROOT / "scripts/test-gpu", "--pack", tmp_path, env=os.environ | {"SHARDKEEP_BIN": str(BIN)})
    simulated = {"LD_LIBRARY_PATH": str(BUILD / "tests/simulator"), "SHARDKEEP_GPU_GIB": "0.03"}
    simulated["SHARDKEEP_TORCH_DEVICE"] = "cpu"  # PyTorch cannot use the simulated driver.
    shown = run(tmp_path / "test-gpu", env=os.environ | simulated, cwd="/").stdout
    assert "PASSED" in shown
    assert "+0 at its least during, +0 after" in shown
    assert "strided views: exact" in shown
    assert "stall: " in shown
