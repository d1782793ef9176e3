"""Tunes, checks and times the suite beside its peers. See docs/reference/benchmarks.md."""

from __future__ import annotations

import argparse
import math
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.figures import Results, Row, counts, merge
from benchmarks.plan import Plan
from benchmarks.run import RunError, run
from benchmarks.table import markdown, progress_line, summary


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    out: Path = options.out.with_suffix(".json")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if options.merge:
            results = merge([Results.load(path) for path in options.merge], options.medians)
        else:
            results = _measure(options, out)
    except (RunError, ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    results.save(out, with_trials=not options.brief)
    out.with_suffix(".md").write_text(markdown(results), encoding="utf-8")
    if find_spec("matplotlib") and results.rows:
        from benchmarks.chart import draw

        draw(results, out.with_suffix(".png"))
    print(summary(results))
    return 0 if all(map(counts, results.rows.values())) else 1


def _measure(options: argparse.Namespace, out: Path) -> Results:
    scale = options.scale or {"cuda:interpreter": "small"}.get(options.target)
    scale = scale or ("cpu" if options.target.startswith("cpu") else "gpu")
    compiles = scale == "cpu" if options.compile is None else options.compile
    names, retune = (
        [n for each in words for n in each.split(",")] for words in (options.names, options.retune)
    )
    plan = Plan(
        options.target,
        scale,
        names,
        options.tune,
        retune,
        options.records,
        compiles,
        options.aten,
        options.providers,
    )
    patience = 45 if plan.torch_device == "cuda" and not compiles else 600
    deadline = time.monotonic() + options.deadline
    runs: list[Results] = []

    def on_row(results: Results, row: Row) -> None:
        merge([*runs, results], medians=True).save(out)
        print(progress_line(row), flush=True)

    for _ in range(options.processes):
        runs.append(run(plan, options.row_limit or plan.tune + patience, deadline, on_row))
        plan = replace(plan, tune=0.0)
    return merge(runs, medians=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names", nargs="*", help="workloads or groups (library, mapped, fused, memory); all if none"
    )
    add("--target", default="cpu", help="cpu, cuda, cuda:interpreter, opencl or webgpu")
    add("--providers", metavar="NAME", help="only this one's kernels: triton, native or simt")
    add("--scale", choices=("gpu", "cpu", "small"), help="the sizes; by default the target's")
    add("--tune", type=float, default=0.0, metavar="SECONDS", help="for each row; 0 tunes nothing")
    add("--retune", nargs="+", default=[], metavar="NAME", help="tune only these rows or groups")
    add("--records", metavar="FILE", help="tuning records to import first, and to keep up to date")
    add(
        "--out",
        type=Path,
        default=Path("build/benchmarks/results"),
        help="gets .json, .md and .png",
    )
    add("--compile", action=argparse.BooleanOptionalAction, help="time torch.compile; on for a CPU")
    add("--aten", action="store_true", help="also time each row with the vendor library allowed")
    add("--processes", type=int, default=1, metavar="N", help="take medians over N processes")
    add(
        "--deadline",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="start no row after this",
    )
    add("--row-limit", type=float, metavar="SECONDS", help="a row that takes longer has hung")
    add(
        "--merge", nargs="+", type=Path, metavar="JSON", help="measure nothing: merge these results"
    )
    add("--medians", action="store_true", help="when merging, take medians and not the last row")
    add("--brief", action="store_true", help="leave the tried configurations out of the JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main())
