"""A kernel with run-time sizes against the static ones at its hint, at half of it and at twice.

python -m benchmarks.dynamic [--target cuda] [--seconds 1.5] [NAME ...]
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

import einsmith as es
from benchmarks.timing import cpu_seconds, gpu_seconds

_ROTATED_BYTES = 200e6


@dataclass(frozen=True)
class Case:
    program: str
    dynamic: bool | dict[str, list[int]]
    hints: dict[str, int]
    """The varying size, on each target."""
    shapes: Callable[[int], list[tuple[int, ...]]]


CASES = {
    "product": Case(
        "c[M, N] +=! a[M, K] * b[K, N]",
        {"a": [0]},
        {"cuda": 2240, "cpu": 560},
        lambda m: [(m, 256), (256, 2048)],
    ),
    "softmax": Case(
        "m[R] >=! x[R, C]; e[R, C] = exp(x[R, C] - m[R]); s[R] +=! e[R, C];"
        " y[R, C] = e[R, C] / s[R]",
        {"x": [0]},
        {"cuda": 8192, "cpu": 512},
        lambda rows: [(rows, 2048)],
    ),
    "bias_relu": Case(
        "y[R, C] = max(x[R, C] + bias[C], 0)",
        True,
        {"cuda": 4096, "cpu": 512},
        lambda columns: [(2048, columns), (columns,)],
    ),
}


def compare(case: Case, target: str, seconds: float) -> Iterator[dict[str, float]]:
    """Each static kernel is tuned at its own size, and the dynamic one at the hint alone."""
    dtype = torch.bfloat16 if target == "cuda" else torch.float32

    def sample(size: int) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=dtype, device=target) for shape in case.shapes(size)]

    def tuned(op: es.Op, inputs: list[torch.Tensor]) -> es.Op:
        if seconds:
            op.tune(*inputs, seconds=seconds, progress=False)
        op(*inputs)
        return op

    hint = case.hints[target]
    dynamic = tuned(es.op(case.program, dynamic=case.dynamic), sample(hint))
    for size in (hint, hint // 2, hint * 2):
        inputs = sample(size)
        ops = {"static": tuned(es.op(case.program, dynamic=False), inputs), "dynamic": dynamic}
        assert not ops["static"]._variant(*inputs).signature.symbols
        torch.testing.assert_close(*(op(*inputs) for op in ops.values()), rtol=2e-2, atol=1e-3)
        if target == "cuda":
            more = int(_ROTATED_BYTES // sum(each.nbytes for each in inputs))
            sets = [inputs, *(sample(size) for _ in range(more))]
            times = gpu_seconds(ops, sets)
        else:
            times = cpu_seconds({name: partial(op, *inputs) for name, op in ops.items()}, False)
        yield {"size": size, **times, "ratio": times["static"] / times["dynamic"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each tuning; 0 for none")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each size")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no case is named {unknown.pop()}")
    with tempfile.TemporaryDirectory() as store:
        os.environ["EINSMITH_CACHE_DIR"] = store
        for name in options.names or CASES:
            for row in compare(CASES[name], options.target, options.seconds):
                line = (
                    f"{name:10} size {row['size']:6}  static {row['static'] * 1e6:8.1f} us"
                    f"  dynamic {row['dynamic'] * 1e6:8.1f} us  ratio {row['ratio']:.2f}"
                )
                print(json.dumps({"name": name, **row}) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
