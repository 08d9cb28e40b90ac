"""Simulates every workload at several sizes, beside DCP's planner, and prints lines of JSON."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = ["fsdp", "dp", "llama", "moe"]

# DCP's coordinator takes about 1 MiB for each rank.
MOST_DCP_RANKS = 1024

# Ranks take turns, so one arena does, and huge pages spare the simulation most of its page faults.
TUNABLES = "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1"


def output_of(*command: object, feed: str | None = None) -> str:
    return subprocess.run(
        [str(word) for word in command],
        input=feed,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | {"GLIBC_TUNABLES": TUNABLES},
    ).stdout


def measure(program: Path, workload: str, ranks: int, folder: Path, flags: list[str]) -> None:
    """Saves at `ranks` and at half of that, and loads each into the other."""

    def simulate(action: str, name: str, size: int, call: str | None = None) -> None:
        lines = output_of(program, action, workload, folder / name, "--simulate", size, *flags)
        for line in lines.splitlines():
            print(json.dumps(json.loads(line) | ({"call": call} if call else {})), flush=True)

    for name, size in [("half", ranks // 2), ("full", ranks)]:
        simulate("save", name, size)
        if workload == "fsdp" and size <= MOST_DCP_RANKS:
            layout = output_of(program, "describe", workload, "--simulate", size)
            planner = Path(__file__).with_name("dcp_planner.py")
            print(output_of(sys.executable, planner, feed=layout), end="", flush=True)
    simulate("load", "full", ranks // 2, "load into half")
    simulate("load", "half", ranks, "load into double")
    output_of(program, "convert", workload, folder / "full", folder / "one")
    simulate("load", "one", ranks, "load from one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="bench-scale")
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024, 16384])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--folder", default="/dev/shm", help="for sparse files of terabytes")
    parser.add_argument("--python", action="store_true", help="talk as Python ranks, not by MPI")
    options = parser.parse_args()
    flags = ["--python"] if options.python else []
    for ranks in options.ranks:
        for workload in options.workloads:
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                measure(options.program, workload, ranks, Path(folder), flags)


if __name__ == "__main__":
    main()
