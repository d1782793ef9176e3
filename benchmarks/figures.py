"""Results as JSON, and the figures that follow from a row's times."""

from __future__ import annotations

import csv
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]

_VERSION = 1
_PEERS = ("eager", "compile", "numpy")
_AGREEMENT = 0.05


@dataclass
class Results:
    machine: dict[str, Any]
    rows: dict[str, Row]

    def add(self, row: Row) -> Row:
        self.rows[row["name"]] = row | _figures(row, self.machine)
        return self.rows[row["name"]]

    def ordered(self) -> list[Row]:
        """The suite's rows in their own order, then any others."""
        order = {name: place for place, name in enumerate(_published())}
        return sorted(self.rows.values(), key=lambda row: order.get(row["name"], len(order)))

    def suite(self) -> list[Row]:
        return [row for row in self.ordered() if row["name"] in _published()]

    def save(self, path: Path, with_trials: bool = True) -> None:
        """One row to a line, so that a change to a committed file reads well."""
        rows = [row if with_trials else _without_trials(row) for row in self.ordered()]
        body = ",\n".join(json.dumps(row) for row in rows)
        machine = json.dumps(self.machine)
        partial = path.with_suffix(".partial")
        partial.write_text(
            f'{{"version": {_VERSION}, "machine": {machine}, "rows": [\n{body}\n]}}\n'
        )
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> Results:
        data = json.loads(path.read_text())
        if not isinstance(data, dict) or data.get("version") != _VERSION:
            raise ValueError(f"{path} does not hold benchmark results of version {_VERSION}")
        return Results(data["machine"], {row["name"]: row for row in data["rows"]})


def merge(runs: Sequence[Results], medians: bool = False) -> Results:
    """A later run's row replaces an earlier one's, and keeps its tuning if it has none.

    With `medians`, each time is the median over the runs that timed the same configuration.
    """
    setups = {(run.machine["device"], run.machine["units"], run.machine["scale"]) for run in runs}
    if len(setups) > 1:
        raise ValueError(f"these results are from different devices or scales: {sorted(setups)}")
    merged = Results(runs[-1].machine, {})
    for name in dict.fromkeys(name for run in runs for name in run.rows):
        rows = [run.rows[name] for run in runs if name in run.rows]
        row = dict(rows[-1])
        alike = [each for each in rows if each.get("config") == row.get("config")]
        if tunings := [each["tuning"] for each in alike if "tuning" in each]:
            row["tuning"] = tunings[-1]
        if medians and "us" in row:
            timings = [each["us"] for each in alike if "us" in each]
            row["us"] = {
                who: statistics.median(each[who] for each in timings if who in each)
                for who in dict.fromkeys(who for each in timings for who in each)
            }
            row["right"] = all(each.get("right", True) for each in alike)
        merged.add(row)
    return merged


def counts(row: Row) -> bool:
    """Whether a row's time counts: it ran, and it was right."""
    return bool(row.get("right")) and "ratio" in row and "failure" not in row


def geometric_mean(rows: Iterable[Row], field: str = "ratio") -> float | None:
    ratios = [row[field] for row in rows if counts(row)]
    return statistics.geometric_mean(ratios) if ratios else None


def _figures(row: Row, machine: dict[str, Any]) -> Row:
    if "us" not in row:
        return {}
    times = row["us"]
    peers = {name: times[name] for name in _PEERS if name in times}
    roofline = row["model_roofline_us"]
    published = _published().get(row["name"])
    if published and "H100" in machine["device"] and machine["scale"] == "gpu":
        roofline = float(published["roofline_us"])
        drift = times["eager"] / float(published["eager_us"])
        if abs(drift - 1) <= _AGREEMENT:
            peers["published"] = float(published["best_peer_us"])
        else:  # the card differs from the one that was measured, and the doubt goes against us
            peers["published, unconfirmed"] = float(published["best_peer_us"]) * min(drift, 1)
    peer = min(peers, key=peers.__getitem__)
    return {
        "best_peer": peer,
        "best_peer_us": peers[peer],
        "ratio": peers[peer] / times["ours"],
        "default_ratio": peers[peer] / times["default"],
        "roofline_us": roofline,
        "roofline_share": roofline / times["ours"],
    }


def _without_trials(row: Row) -> Row:
    if "tuning" not in row:
        return row
    return row | {"tuning": {key: value for key, value in row["tuning"].items() if key != "trials"}}


@cache
def _published() -> dict[str, dict[str, str]]:
    with Path(__file__).with_name("peers_h100.csv").open(newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}
