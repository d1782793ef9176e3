"""Times each matrix instruction that this processor has, beside PyTorch.

python -m benchmarks.matrix_units [--size 2048]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import einsmith as es
from benchmarks.timing import cpu_seconds
from einsmith.backends.cpu.detect import host_device

_INT8 = "c[M, N] +=! a[M, K].cast(`int32`) * b[K, N].cast(`int32`)"
_FLOAT = "c[M, N] +=! a[M, K] * b[K, N]"
_CASES: dict[torch.dtype, tuple[str, Callable[..., torch.Tensor]]] = {
    torch.int8: (_INT8, torch._int_mm),
    torch.bfloat16: (_FLOAT, torch.mm),
    torch.float32: (_FLOAT, torch.mm),
}


def measure(dtype: torch.dtype, size: int) -> None:
    """The best-ranked schedule of each instruction, untuned. Whole numbers make every sum exact."""
    text, peer = _CASES[dtype]
    a, b = torch.randint(-64, 64, (2, size, size)).to(dtype)
    compiler = es.op(text)._variant(a, b).compiler
    default = compiler.default()
    ranking = compiler.ranking(compiler.plan(default.fusion).groups[0])
    best = {each.instruction: each for each in reversed(ranking) if each.instruction}
    ops = {
        name: es.op(text, config=replace(default, schedules=(schedule,)).to_text())
        for name, schedule in best.items()
    }
    exact = a.double() @ b.double()
    calls: dict[str, Callable[..., torch.Tensor]] = {**ops, "torch": peer}
    times = cpu_seconds({name: partial(call, a, b) for name, call in calls.items()}, is_brief=False)
    for name, call in calls.items():
        result = call(a, b)
        verdict = "right" if torch.equal(result, exact.to(result.dtype)) else "DIFFERS"
        seconds = times[name]
        print(
            f"{dtype!s:15} {name:12} {seconds * 1e3:8.2f} ms"
            f" {2 * size**3 / seconds / 1e9:8.0f} Gop/s"
            f"  ratio {times['torch'] / seconds:5.2f}  {verdict}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    size, device = parser.parse_args().size, host_device()
    torch.set_num_threads(device.units)
    print(f"{device.name}, {device.units} threads: {' '.join(device.features)}")
    for dtype in _CASES:
        measure(dtype, size)


if __name__ == "__main__":
    main()
