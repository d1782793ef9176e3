"""Rows of times as a table and as a chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from einsmith.errors import Error, TargetError
from einsmith.torch.bench.contenders import EAGER, EINSMITH, INDUCTOR, UNTUNED, WITH_ATEN, Row
from einsmith.tune.report import duration

_COLOURS = {
    EAGER: "#bbbbbb",
    INDUCTOR: "#ee7733",
    UNTUNED: "#aa99cc",
    EINSMITH: "#4477aa",
    WITH_ATEN: "#66ccee",
}
_CHART_FORMATS = (".png", ".svg", ".pdf")


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """A heading, and a line for each row. A ratio is Inductor's time over ours."""
    labels = _labels(rows)
    ours = [label for label in labels if label not in (EAGER, INDUCTOR)]
    lines = [["", *labels, *(f"ratio{label.removeprefix(EINSMITH)}" for label in ours), "lowered"]]
    for row in rows:
        times = (duration(row.seconds[each]) if each in row.seconds else "" for each in labels)
        ratios = (
            "wrong" if each in row.wrong else f"{ratio:.2f}" if ratio else ""
            for each in ours
            for ratio in [row.ratio(each)]
        )
        lines.append([_title(row), *times, *ratios, f"{row.lowered:.0%}"])
    return lines


def table(rows: Sequence[Row]) -> str:
    lines = cells(rows)
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in lines
    )


def check_chart(path: Path) -> None:
    """Before anything is timed."""
    if path.suffix not in _CHART_FORMATS:
        raise Error(f"a chart's name must end in {', '.join(_CHART_FORMATS)}, not {path.name!r}")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise TargetError("a chart needs matplotlib: pip install matplotlib") from None


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each time as a share of Inductor's, so that layers of any size can be compared."""
    from matplotlib.figure import Figure

    rows, labels = [row for row in rows if INDUCTOR in row.seconds], _labels(rows)
    figure = Figure(figsize=(8, 1.3 + 0.15 * len(rows) * (len(labels) + 1)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(labels) + 1)
    for place, label in enumerate(labels):
        own = {at: row for at, row in enumerate(rows) if label in row.seconds}
        shares = [row.seconds[label] / row.seconds[INDUCTOR] for row in own.values()]
        centres = [at + (place - (len(labels) - 1) / 2) * height for at in own]
        bars = axes.barh(centres, shares, height, color=_COLOURS[label], label=label)
        notes = ["wrong" if label in r.wrong else duration(r.seconds[label]) for r in own.values()]
        axes.bar_label(bars, notes, padding=2, fontsize=6)
    axes.axvline(1, color="#cccccc", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(rows)), [_title(row) for row in rows], fontsize=8, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("time over Inductor's (shorter is faster)")
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=len(labels), loc="outside lower center", fontsize=8)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _labels(rows: Sequence[Row]) -> list[str]:
    return [label for label in _COLOURS if any(label in row.seconds for row in rows)]


def _title(row: Row) -> str:
    return row.name if row.count == 1 else f"{row.name} (x{row.count})"
