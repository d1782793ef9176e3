"""Times the gallery's kernels, untuned, and prints its table.

python -m benchmarks.gallery [ROW ...] [--device cpu]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch

from benchmarks.gallery.row import Calls, rows
from benchmarks.timing import cpu_seconds, graph_seconds, stream_seconds


def seconds(calls: Calls, device: str) -> tuple[float, float]:
    if device == "cpu":
        times = cpu_seconds({"ours": calls.ours, "peer": calls.peer}, is_brief=False)
        return times["ours"], times["peer"]

    def timed(call: Callable[[], object]) -> float:
        estimate = stream_seconds(call, count=3)
        return graph_seconds(call, estimate) if calls.is_captured else estimate

    return timed(calls.ours), timed(calls.peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ROW")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    options = parser.parse_args()
    print(
        "| kernel | sizes | µs | peer | its µs | ratio |\n| --- | --- | ---: | --- | ---: | ---: |"
    )
    for row in rows():
        if options.device in row.devices and row.name in (options.names or [row.name]):
            calls = row.calls(options.device, False)
            difference, (ours, peer) = calls.difference(), seconds(calls, options.device)
            ratio = (
                f"{peer / ours:.2f}"
                if difference <= calls.tolerance
                else f"DIFFERS by {difference:.1e}"
            )
            cells = [
                row.name,
                calls.sizes,
                f"{ours * 1e6:,.0f}",
                calls.peer_name,
                f"{peer * 1e6:,.0f}",
            ]
            print(f"| {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
