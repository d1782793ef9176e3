"""Times four networks through `es.model`, untuned, beside ONNX Runtime on as many threads.

python -m benchmarks.onnx_cpu [--threads 2 16] [--batches 1 16] [--networks minilm] [--json FILE]

First one process for each row builds it, side by side. Then each row is timed alone, in the process
that built it, in alternating blocks. A ratio is ONNX Runtime's time over ours.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.onnx_cpu.measure import Row, serve
from benchmarks.onnx_cpu.networks import NETWORKS
from einsmith import settings

_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
_HEADING = "| network | batch | threads | ours, ms | ONNX Runtime, ms | ratio | error |"


def _start(row: Row, rounds: int) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(row, rounds, theirs), daemon=True).start()
    theirs.close()
    return ours


def measure(rows: list[Row], rounds: int) -> list[dict[str, Any]]:
    """As many rows at a time as there are cores, which also bounds the memory."""
    os.environ.update(_MALLOC, OPENBLAS_NUM_THREADS="1")
    results, width = [], settings.usable_cores()
    print(_HEADING, "| --- " * 7 + "|", sep="\n", flush=True)
    for first in range(0, len(rows), width):
        workers = [_start(row, rounds) for row in rows[first : first + width]]
        for worker in workers:
            worker.recv()
        for worker in workers:
            worker.send("time")
            results.append(result := worker.recv())
            print(
                "| {network} | {batch} | {threads} | {ours_ms:.2f} | {peer_ms:.2f} | {ratio:.2f}"
                " | {error:.0e} |".format(**result),
                flush=True,
            )
    return results


def main() -> None:
    cores = settings.usable_cores()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({min(2, cores), cores}))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    parser.add_argument("--rounds", type=int, default=3, help="blocks for each contender")
    parser.add_argument("--json", type=Path, help="a file for the rows")
    given = parser.parse_args()
    rows = itertools.product(given.threads, given.networks, given.batches)
    results = measure([Row(network, batch, n) for n, network, batch in rows], given.rounds)
    for threads in given.threads:
        ratios = [each["ratio"] for each in results if each["threads"] == threads]
        mean = statistics.geometric_mean(ratios)
        print(f"{threads} threads: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    if given.json:
        given.json.write_text(json.dumps(results, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
