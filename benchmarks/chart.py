"""Results as a bar chart of ratios."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from benchmarks.figures import Results, counts, geometric_mean

_COLOURS = {
    "library": "#4477aa",
    "mapped": "#228833",
    "fused": "#ee7733",
    "memory": "#aa3377",
    "further": "#66ccee",
    "vector_unit": "#ccbb44",
}


def draw(results: Results, path: Path) -> None:
    rows = results.suite() or results.ordered()
    figure = Figure(figsize=(max(6.0, 1.5 + 0.26 * len(rows)), 4.8), layout="constrained")
    axes = figure.subplots()
    for group, colour in _COLOURS.items():
        members = {at: row for at, row in enumerate(rows) if row["group"] == group and counts(row)}
        if members:
            label = f"{group}: {geometric_mean(members.values()):.2f}"
            heights = [row["ratio"] - 1 for row in members.values()]
            axes.bar(list(members), heights, bottom=1, color=colour, label=label)
    untuned = {at: row["default_ratio"] for at, row in enumerate(rows) if counts(row)}
    axes.plot(list(untuned), list(untuned.values()), "k_", label="untuned")
    for at in set(range(len(rows))) - set(untuned):
        axes.text(at, 1, " failed", rotation=90, ha="center", va="bottom", color="#cc3311")
    ratios = [1, *untuned.values(), *(row["ratio"] for row in rows if counts(row))]
    axes.set_yscale("log", base=2)
    axes.set_ylim(min(ratios) / 1.2, max(ratios) * 1.5)
    axes.yaxis.set_major_locator(FixedLocator([0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8, 16, 32]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [row["name"] for row in rows], rotation=90, fontsize=8)
    axes.set_xlim(-1, len(rows))
    axes.set_ylabel("best peer's time over ours")
    axes.set_title(f"Einsmith on {results.machine['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=5, loc="upper left", fontsize=8)
    figure.savefig(path, dpi=110)
