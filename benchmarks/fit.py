"""Fits a cost model's constants to tuning trials, and rewrites them in its module.

python -m benchmarks.fit MODULE RESULTS.json...

The constants are the module's own public floats, as in einsmith.targets.triton.product_cost.
"""

from __future__ import annotations

import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import einsmith as es
from benchmarks.figures import Results
from benchmarks.row import make_op
from benchmarks.suite import further, workloads
from benchmarks.suite.workload import Scale
from einsmith.targets.config import Config

_CONSTANT = re.compile(r"^([A-Z][A-Z_]*) = (\d+\.\d+)$", re.MULTILINE)
_PULL = 0.04
"""Towards the present values, which then stand wherever the trials say nothing."""


@dataclass(frozen=True)
class Trial:
    row: str
    seconds: float
    estimate: Callable[[], float]


def trials_in(path: Path) -> Iterator[Trial]:
    run = Results.load(path)
    scale = run.machine["scale"]
    suite = {
        row.name: row for row in [*workloads(scale), *further.workloads(Scale.named(scale, None))]
    }
    for name in run.rows.keys() & suite.keys():
        specs = (es.Spec(*spec) for spec in suite[name].inputs.values())
        compiler = make_op(suite[name], run.machine["family"]).variant(*specs).compiler
        for trial in run.rows[name].get("tuning", {}).get("trials", []):
            if trial["status"] == "timed" and trial["provider"] == "generated":
                yield Trial(
                    name,
                    trial["seconds"],
                    partial(compiler.estimate, Config.from_text(trial["config"])),
                )


def errors(trials: Sequence[Trial]) -> np.ndarray:
    return np.log([trial.estimate() / trial.seconds for trial in trials])


def report(title: str, trials: Sequence[Trial]) -> None:
    """The model's error, and how much slower than a row's best its first choice is."""
    rows = [[trial for trial in trials if trial.row == name] for name in {t.row for t in trials}]
    losses = [
        min(own, key=lambda t: t.estimate()).seconds / min(t.seconds for t in own) for own in rows
    ]
    error, loss = math.exp(np.median(np.abs(errors(trials)))), math.exp(np.log(losses).mean())
    print(f"{title}: median error {error:.2f}, loss {loss:.2f}, worst loss {max(losses):.2f}")


def main(name: str, *paths: str) -> None:
    module = importlib.import_module(name)
    file = Path(str(module.__file__))
    text = file.read_text(encoding="utf-8")
    present = {constant: float(value) for constant, value in _CONSTANT.findall(text)}

    def put(logs: np.ndarray) -> None:
        for (constant, value), log in zip(present.items(), logs, strict=True):
            setattr(module, constant, value * math.exp(log))

    trials = [trial for path in paths for trial in trials_in(Path(path))]
    put(np.linspace(0.01, 0.02, len(present)))
    nudged = errors(trials)
    put(np.zeros(len(present)))
    is_modelled = np.isfinite(nudged) & (nudged != errors(trials))
    trials = [trial for trial, keep in zip(trials, is_modelled, strict=True) if keep]
    best = {t.row: t.seconds for t in sorted(trials, key=lambda trial: -trial.seconds)}
    # Each row counts alike, and within it the trials near the best count most.
    nearness = np.array([best[trial.row] / trial.seconds for trial in trials]) ** 3
    names = np.array([trial.row for trial in trials])
    weights = np.sqrt(nearness / [nearness[names == trial.row].sum() for trial in trials])

    def residuals(logs: np.ndarray) -> np.ndarray:
        put(logs)
        return np.concatenate([errors(trials) * weights, _PULL * logs])

    report(f"{len(trials)} trials of {len(best)} rows, before", trials)
    put(least_squares(residuals, np.zeros(len(present)), max_nfev=8).x)
    report("after", trials)

    def fitted(found: re.Match[str]) -> str:
        value = float(f"{getattr(module, found[1]):.3g}")
        return f"{found[1]} = {np.format_float_positional(value, trim='0')}"

    file.write_text(_CONSTANT.sub(fitted, text), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
