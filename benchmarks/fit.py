"""Fits cost models' constants to tuning trials, and rewrites them in their modules.

python -m benchmarks.fit MODULE[,MODULE...] RESULTS.json...

The constants are a module's own public floats, as in einsmith.codegen.triton.product_cost.
"""

from __future__ import annotations

import importlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
from scipy.optimize import least_squares

import einsmith as es
from benchmarks.figures import Results
from benchmarks.row import make_op
from benchmarks.suite import further, workloads
from benchmarks.suite.workload import Scale
from einsmith.compiler.config import Config
from einsmith.compiler.pipeline import Compiler

_CONSTANT = re.compile(r"^([A-Z][A-Z_]*) = (\d+\.\d+)$", re.MULTILINE)
_PULL = 0.12
"""Towards the present values, which then stand wherever the trials say nothing."""
_DOUBT = 0.02
"""Estimates this close count as a tie for first choice, which keeps the loss smooth."""


@dataclass(frozen=True)
class Row:
    """The timed trials of one workload."""

    compiler: Compiler
    configs: list[Config]
    seconds: np.ndarray
    is_offered: np.ndarray
    """Whether each could be the untuned default, and was not just met by the local search."""

    def judged(self) -> tuple[np.ndarray, float]:
        """The estimates' errors, and how much slower than the best the first choice is, as logs."""
        estimates = np.log([self.compiler.estimate(config) for config in self.configs])
        offered, times = estimates[self.is_offered], np.log(self.seconds[self.is_offered])
        chances = np.exp((offered.min() - offered) / _DOUBT)
        return estimates - np.log(self.seconds), chances @ times / chances.sum() - times.min()

    def residuals(self) -> np.ndarray:
        """Each row counts alike, and within it the trials near the best count most."""
        (errors, loss), nearness = self.judged(), (self.seconds.min() / self.seconds) ** 2
        return np.append(errors * np.sqrt(nearness / nearness.sum()), 2 * loss)


def rows_in(runs: Sequence[Results]) -> Iterator[Row]:
    scale, family = runs[0].machine["scale"], runs[0].machine["family"]
    for workload in [*workloads(scale), *further.workloads(Scale.named(scale, None))]:
        tunings = [run.rows.get(workload.name, {}).get("tuning", {}) for run in runs]
        timed = {
            Config.from_text(trial["config"]): trial["seconds"]
            for tuning in tunings
            for trial in tuning.get("trials", [])
            if trial["status"] == "timed" and trial["provider"] == "generated"
        }
        if timed:
            specs = (es.Spec(*spec) for spec in workload.inputs.values())
            compiler = make_op(workload, family)._variant(*specs).compiler
            default = compiler.default()
            offers = {
                default,
                *(compiler.apply(default, move) for move in compiler.ranked(default)),
            }
            configs = [each for each in timed if math.isfinite(compiler.estimate(each))]
            is_offered = np.array([each in offers for each in configs])
            if is_offered.any():
                yield Row(
                    compiler, configs, np.array([timed[each] for each in configs]), is_offered
                )


def report(title: str, rows: Sequence[Row]) -> None:
    errors, losses = zip(*(row.judged() for row in rows), strict=True)
    error, loss = math.exp(np.median(np.abs(np.concatenate(errors)))), np.exp(losses)
    mean = math.exp(np.mean(losses))
    print(f"{title}: median error {error:.2f}, loss {mean:.2f}, worst loss {loss.max():.2f}")


def _text(module: ModuleType) -> str:
    return Path(str(module.__file__)).read_text(encoding="utf-8")


def _rewrite(module: ModuleType) -> None:
    def fitted(found: re.Match[str]) -> str:
        value = float(f"{getattr(module, found[1]):.3g}")
        return f"{found[1]} = {np.format_float_positional(value, trim='0')}"

    Path(str(module.__file__)).write_text(_CONSTANT.sub(fitted, _text(module)), encoding="utf-8")


def main(names: str, *paths: str) -> None:
    modules = [importlib.import_module(name) for name in names.split(",")]
    constants = [
        (m, name, float(value)) for m in modules for name, value in _CONSTANT.findall(_text(m))
    ]
    rows = list(rows_in([Results.load(Path(path)) for path in paths]))

    def residuals(logs: np.ndarray) -> np.ndarray:
        for (module, name, value), log in zip(constants, logs, strict=True):
            setattr(module, name, value * math.exp(log))
        return np.concatenate([*(row.residuals() for row in rows), _PULL * logs])

    report(f"{sum(len(row.configs) for row in rows)} trials of {len(rows)} rows, before", rows)
    residuals(least_squares(residuals, np.zeros(len(constants)), max_nfev=12).x)
    report("after", rows)
    for module in modules:
        _rewrite(module)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
