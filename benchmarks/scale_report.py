"""Prints a table of the lines of JSON that scale.py wrote, and draws them."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Row = dict[str, Any]

NAMES = {"fsdp": "FSDP", "dp": "Data parallel", "llama": "Llama-405B", "moe": "Experts"}
MIB = 1 << 20


def print_table(rows: list[Row]) -> None:
    columns: dict[str, Callable[[Row], object]] = {
        "Workload": lambda row: row["workload"],
        "Call": lambda row: row["call"],
        "Ranks": lambda row: row["ranks"],
        "Memory, MiB": lambda row: f"{row['memory']['most'] / MIB:.2f}",
        "Rank 0": lambda row: f"{row['memory'].get('rank_0', row['memory']['most']) / MIB:.2f}",
        "Plan, ms": lambda row: (
            f"{1000 * row['plan_seconds']:.1f}" if "plan_seconds" in row else ""
        ),
        "Steps": lambda row: row.get("plan_steps", ""),
        "Index, kB": lambda row: round(row["index_bytes"] / 1000),
        "Footers, kB": lambda row: round(row.get("footer_bytes", 0) / 1000),
    }
    for title, figure in [
        ("Planning, B", "plan_bytes"),
        ("Commit, B", "commit_bytes"),
        ("Messages", "messages"),
        ("Peers", "peers"),
        ("Files", "files"),
    ]:
        columns[title] = most_of(figure)
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(str(cell(row)) for cell in columns.values())} |")


def most_of(figure: str) -> Callable[[Row], object]:
    return lambda row: row[figure]["most"] if figure in row else ""


def draw(rows: list[Row], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "scale", "font.size": 9})
    figure, (memory, time) = plt.subplots(1, 2, figsize=(9.5, 3.9), layout="constrained")
    lines = [("fsdp", "dcp", "PyTorch DCP, FSDP", "black")]
    lines += [(key, "first save", f"Shardkeep, {name}", "") for key, name in NAMES.items()]
    for workload, call, label, color in lines:
        points = [row for row in rows if (row["workload"], row["call"]) == (workload, call)]
        points.sort(key=lambda row: row["ranks"])
        ranks = [row["ranks"] for row in points]
        style = {"label": label, "color": color or None, "marker": "o", "markersize": 4}
        memory.loglog(ranks, [row["memory"]["most"] / MIB for row in points], **style)
        time.loglog(ranks, [row["plan_seconds"] for row in points], **style)
    memory.set(title="Metadata memory of the busiest rank", ylabel="MiB")
    time.set(title="Critical path of the first plan", ylabel="CPU seconds")
    for axes in (memory, time):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("Ranks (all points are simulated in one process)")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*memory.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    print_table(rows)
    draw(rows, options.plot)


if __name__ == "__main__":
    main()
