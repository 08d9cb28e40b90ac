"""Turns the rows of races into tables and a chart."""

from __future__ import annotations

import re
from pathlib import Path

from compare.race import Row

CHARTED = {
    "Shardkeep": "#1f6fb2",
    "DCP": "#d9822b",
    "DCP, tuned": "#f0bd86",
    "torch_checkpointing": "#b5533c",
    "Orbax, uncompressed": "#8a62b0",
    "safetensors": "#8c8c8c",
}


def add_ratios(rows: list[Row]) -> None:
    """The limit of a race is its fastest plain contender."""
    plain = [row["seconds"] for row in rows if row["contender"].startswith("Plain")]
    ours = [row["seconds"] for row in rows if row["contender"] == "Shardkeep"]
    for row in rows:
        row["over_limit"] = row["seconds"] / min(plain) if plain else None
        row["over_shardkeep"] = row["seconds"] / ours[0] if ours else None


def table(rows: list[Row], ranks: int) -> str:
    def ratio(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}"

    first = rows[0]
    moved = "stored" if "stored_bytes" in first else "read"
    lines = [
        f"{first['scenario']}: {first['bytes'] / 2**30:.2f} GiB in {first['tensors']:,} tensors",
        f"{'':26}{'seconds':>9}{'/ limit':>9}{'/ ours':>9}{'extra MiB':>11}{moved:>8}",
    ]
    for row in rows:
        share = row.get("stored_bytes", row["read_bytes"] * ranks) / row["bytes"]
        lines.append(
            f"  {row['contender']:24}{row['seconds']:9.3f}{ratio(row['over_limit']):>9}"
            f"{ratio(row['over_shardkeep']):>9}{row['extra_mib']:11.0f}{share:8.3f}"
        )
    return "\n".join(lines)


def draw(races: list[list[Row]], caption: str, path: Path) -> None:
    """A panel for each race against a peer, with the limit as a line."""
    import matplotlib.pyplot as plt

    races = [rows for rows in races if sum(row["contender"] in CHARTED for row in rows) > 1]
    races = [
        rows for rows in races if not re.search("BF16|interface|48 large", rows[0]["scenario"])
    ]
    if not races:
        return
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bench", "font.size": 9})
    lines = -(-len(races) // 2)
    figure = plt.figure(figsize=(9.5, 1.5 * lines + 0.4), layout="constrained")
    for number, rows in enumerate(races):
        axes = figure.add_subplot(lines, 2, number + 1)
        seconds = {row["contender"]: row["seconds"] for row in rows}
        names = [name for name in CHARTED if name in seconds]
        times = [seconds[name] for name in names]
        bars = axes.barh(names, times, color=[CHARTED[name] for name in names])
        axes.bar_label(bars, fmt="%.2f s", padding=3)
        if rows[0]["over_limit"] is not None:
            limit = rows[0]["seconds"] / rows[0]["over_limit"]
            axes.axvline(limit, color="black", linestyle=":", linewidth=1)
        axes.set_title(rows[0]["scenario"], loc="left", fontweight="bold", fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.2 * max(times)), ylim=(len(CHARTED) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"{caption} The dotted line is plain I/O, or memcpy.", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
