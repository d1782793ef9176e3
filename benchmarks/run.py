"""A run: it starts the process that measures, and starts another whenever a row kills it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.figures import Results, Row
from benchmarks.plan import Plan

_CHILD = [sys.executable, "-m", "benchmarks.child"]
_KEEP_FREED_PAGES = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


class RunError(Exception):
    """The run could not start."""


def run(
    plan: Plan, row_limit: float, deadline: float, on_row: Callable[[Results, Row], None]
) -> Results:
    """`deadline` is on the monotonic clock. No row starts that could not be tuned before it."""
    results = Results({}, {})
    while True:
        wanted: list[str] = []
        row: Row | None = None
        began = 0.0
        for event in _events(plan, list(results.rows), row_limit):
            if "refusal" in event:
                raise RunError(event["refusal"])
            if "machine" in event:
                results.machine, wanted = event["machine"], event["rows"]
            elif "begin" in event:
                began = time.monotonic()
                if began + plan.tune > deadline:
                    return results
                row = {"name": event["begin"], "group": event["group"]}
            elif row is not None:
                row |= event.get("fields", {})
                if "death" in event:
                    row["failure"] = event["death"]
                if "fields" not in event:
                    row["wall_seconds"] = time.monotonic() - began
                    on_row(results, results.add(row))
                    row = None
            elif "death" in event and not set(wanted) & set(results.rows):
                raise RunError(event["death"])
        if set(wanted) <= set(results.rows):
            return results


def child_environment() -> dict[str, str]:
    """For a process that measures: it can import this package, and keeps the pages it frees."""
    root = str(Path(__file__).resolve().parent.parent)
    paths = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return os.environ | _KEEP_FREED_PAGES | {"PYTHONPATH": paths}


def _events(plan: Plan, done: list[str], limit: float) -> Iterator[dict[str, Any]]:
    request = json.dumps({"plan": asdict(plan), "done": done, "limit": limit})
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*_CHILD, request], stdout=subprocess.PIPE, stderr=log, env=child_environment()
        ) as child,
    ):
        assert child.stdout is not None
        try:
            yield from (json.loads(line) for line in child.stdout if line.endswith(b"\n"))
            if code := child.wait():
                log.seek(0)
                text = log.read().decode(errors="replace")[-6000:]
                cause = "hung" if "Timeout (" in text else f"died with status {code}"
                yield {"death": f"{text}\nthe process {cause}"}
        finally:
            child.kill()
