"""Times whole jobs under eager, Inductor and untuned Einsmith. See docs/reference/benchmarks.md."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.figures import Results, Row
from benchmarks.jobs import JOBS
from benchmarks.jobs.run import run
from benchmarks.jobs.table import markdown, progress_line
from benchmarks.run import child_environment
from benchmarks.suite import select
from einsmith import settings

_MOST_WORKERS = 10
"""By default, since each holds its job's tensors on the one GPU."""


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    deadline = time.monotonic() + options.deadline
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if not find_spec("transformers"):
        parser.error("the jobs need transformers: pip install transformers")
    try:
        jobs = select(list(JOBS.values()), options.names)
        if not options.small and not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU here; --small runs the small forms on the CPU")
        results = Results({}, {job.name: {"name": job.name, "group": job.group} for job in jobs})
        options.out.parent.mkdir(parents=True, exist_ok=True)
        results.save(options.out)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    for ending in (signal.SIGTERM, signal.SIGHUP):  # a stopped worker cannot notice that we left
        signal.signal(ending, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        os.environ.update(child_environment())
        os.environ["EINSMITH_CACHE_DIR"] = store  # so that untuned means untuned
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        with closing(run(jobs, not options.small, options.workers, deadline)) as rows:
            _record(rows, results, options.out)
    print(f"\n{markdown(results)}")
    return 0 if all("ratio" in row for row in results.rows.values()) else 1


def _record(rows: Iterable[Row], results: Results, out: Path) -> None:
    for row in rows:
        results.machine = row.pop("machine", results.machine)
        results.rows[row["name"]] = row
        results.save(out)
        print(progress_line(row), flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    groups = ", ".join(dict.fromkeys(job.group for job in JOBS.values()))
    workers = min(settings.usable_cores(), _MOST_WORKERS)
    add("names", nargs="*", help=f"jobs or groups ({groups}); all if none")
    add("--out", type=Path, required=True, metavar="FILE", help="gets the results as JSON")
    add("--small", action="store_true", help="run the small forms on the CPU, as a check")
    add("--workers", type=int, default=workers, metavar="N", help="jobs that compile at once")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="time no job later")
    return parser


if __name__ == "__main__":
    sys.exit(main())
