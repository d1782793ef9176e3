"""What Einsmith costs the host: importing it, a first call, one from the store, and a warm one.

python -m benchmarks.overhead [--target cuda]
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from einsmith import settings

_ADD = "y[I] = a[I] + b[I]"
_PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
_ROUNDS, _CALLS = 15, 1000

_IMPORT = "import time; t = time.perf_counter(); import einsmith; print(time.perf_counter() - t)"
_FIRST_CALL = """
import sys, time, einsmith as es
text, target = sys.argv[1:]
if target == "cuda":
    import torch
    a = torch.ones(512, 512, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
else:
    import numpy
    a = numpy.ones((512, 512), "float32")
began = time.perf_counter()
c = es.op(text)(a, a)
es.synchronize()
print(time.perf_counter() - began)
assert float(c[7, 9]) == 512
"""


def _in_new_process(code: str, store: str, *arguments: str) -> float:
    environment = settings.child_environment() | {"EINSMITH_CACHE_DIR": store}
    return float(subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment))


def cold_seconds(target: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as store:
        return {
            "import": statistics.median(_in_new_process(_IMPORT, store) for _ in range(3)),
            "first call": _in_new_process(_FIRST_CALL, store, _PRODUCT, target),
            "first call from the store": _in_new_process(_FIRST_CALL, store, _PRODUCT, target),
        }


def warm_seconds(target: str) -> dict[str, float]:
    """The host's time for one call on 1,024 elements, the contenders taking turns."""
    import torch

    import einsmith as es

    a, b, out = (torch.randn(1024, device=target) for _ in range(3))
    add, dynamic = es.op(_ADD), es.op(_ADD, dynamic=True)
    calls: dict[str, Callable[[], Any]] = {
        "torch.add": lambda: torch.add(a, b),
        "warm call": lambda: add(a, b),
        "warm call, dynamic": lambda: dynamic(a, b),
        "warm call, by name": lambda: add(a=a, b=b),
        "warm call, out=": lambda: add(a, b, out=out),
    }
    laps: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            torch.testing.assert_close(call(), a + b)
            began = time.perf_counter()
            for _ in range(_CALLS):
                call()
            es.synchronize()
            laps[name].append((time.perf_counter() - began) / _CALLS)
    return {name: statistics.median(times) for name, times in laps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", action="store_true", help="print seconds as JSON")
    options = parser.parse_args()
    cold, warm = cold_seconds(options.target), warm_seconds(options.target)
    if options.json:
        print(json.dumps(cold | warm))
        return
    for name, seconds in cold.items():
        print(f"{name:26} {seconds:7.3f} s")
    for name, seconds in warm.items():
        print(f"{name:26} {seconds * 1e6:7.2f} us  {seconds / warm['torch.add']:.2f} x torch.add")


if __name__ == "__main__":
    main()
