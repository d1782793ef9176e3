"""Builds an instance of each of Composable Kernel's operators, and calls it at two sizes.

    python -m scripts.check_ck [CASE...]

It needs `ck4inductor` and ROCm's compiler (or scripts/stand_in_rocm.sh), and no GPU. CK's host code
runs against the tests' mock of HIP, which records each launch's grid and computes nothing.
"""

from __future__ import annotations

import ctypes
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import einsmith as es
from einsmith.backends.cuda.library import CUlaunchConfig
from tests.backends.rocm.mock_gpu import MockHip

_PRODUCT = "c[M, N] +=! a[M, K] * b[N, K]"
_WINDOWS = "where H in 16, W in 16"


class Case(NamedTuple):
    template: str
    text: str
    first: tuple[int, ...]
    """The first operand's shape. Its leading size is left to run time."""
    second: tuple[int, ...]


CASES = {
    "gemm": Case("gemm", _PRODUCT, (2240, 256), (2048, 256)),
    "tile": Case("tile", _PRODUCT, (2240, 256), (2048, 256)),
    "batched": Case(
        "batched", "c[B, M, N] +=! a[B, M, K] * b[B, N, K]", (4, 512, 256), (4, 512, 256)
    ),
    "nhwc": Case(
        "conv",
        f"c[N, H, W, F] +=! a[N, H + R - 1, W + S - 1, C].pad(0) * b[F, R, S, C] {_WINDOWS}",
        (8, 16, 16, 64),
        (128, 3, 3, 64),
    ),
    "nchw": Case(
        "conv",
        f"c[N, F, H, W] +=! a[N, C, H + R - 1, W + S - 1].pad(0) * b[F, C, R, S] {_WINDOWS}",
        (8, 64, 16, 16),
        (128, 64, 3, 3),
    ),
}


def check(case: Case, mock: Any) -> str:
    dtype = "bfloat16" if case.template == "batched" else "float16"
    options: dict[str, Any] = {"target": "rocm:gfx942", "providers": "ck", "dynamic": {"a": [0]}}
    specs = es.Spec(dtype, case.first), es.Spec(dtype, case.second)
    provider_set = es.op(case.text, **options)._variant(*specs).provider_set
    provider_set.require_one()
    configs = provider_set["ck"].configs()
    config = next(each for each in configs if each.instances[0].startswith(case.template))
    op = es.op(case.text, config=config.to_text(), **options)
    artifact = op._variant(*specs).artifact
    if not any(b"amdgcn-amd-amdhsa--gfx942" in binary.code for _, binary in artifact.kernels):
        raise es.TargetError("the library holds no code for gfx942")
    grids = {}
    for size in (case.first[0], 3 * case.first[0] + 1):
        second = (size, *case.second[1:]) if case.template == "batched" else case.second
        arrays = np.zeros((size, *case.first[1:]), dtype), np.zeros(second, dtype)
        mock.variable("hosted_count").value = 0
        op(*arrays)
        if op._variant(*arrays).artifact.kernels != artifact.kernels:
            raise es.TargetError(f"the size {size} took another binary")
        launches = mock.variable("hosted", CUlaunchConfig * 16)[
            : mock.variable("hosted_count").value
        ]
        grids[size] = [each.gridDimX * each.gridDimY * each.gridDimZ for each in launches]
    fewer, more = map(sum, grids.values())
    if not 0 < fewer < more:
        raise es.TargetError(f"the grids do not follow the size: {grids}")
    return f"{config.instances[0]}; blocks of each launch, by size: {grids}"


def main(names: list[str]) -> int:
    failed = False
    with tempfile.TemporaryDirectory() as folder, MockHip(Path(folder)).as_the_target() as mock:
        ctypes.CDLL(mock.path, ctypes.RTLD_GLOBAL)  # so that it takes CK's calls of HIP
        for name in names or CASES:
            try:
                print(f"{name}: {check(CASES[name], mock)}", flush=True)
            except es.Error as error:
                print(f"{name} FAILED: {error}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
