"""Times small warm calls under `einsmith.torch.use()` beside eager, on a GPU if there is one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

import einsmith.torch

_CALLS = 1000
_ROUNDS = 11


def _microseconds(call: Callable[[], torch.Tensor]) -> float:
    wait = torch.cuda.synchronize if call().is_cuda else torch.cpu.synchronize

    def one_round() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        wait()
        return (time.perf_counter() - start) / _CALLS * 1e6

    return statistics.median(one_round() for _ in range(_ROUNDS))


def main() -> None:
    x, y = torch.randn(2, 1024, device="cuda" if torch.cuda.is_available() else "cpu")
    calls = {"x + y": lambda: x + y, "x.add_(y)": lambda: x.add_(y), "x * 2.0": lambda: x * 2.0}
    for name, call in calls.items():
        before = _microseconds(call)
        with einsmith.torch.use() as log:
            ours = _microseconds(call)
        eager = min(before, _microseconds(call))
        print(f"{name}: eager {eager:.1f} us, ours {ours:.1f} us, {ours / eager:.2f} times; {log}")


if __name__ == "__main__":
    main()
