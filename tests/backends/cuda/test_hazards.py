"""Kernels that Triton or the assembler once got wrong."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cuda.build import TritonBuilder
from einsmith.backends.registry import device_for

STEM = (
    "y[N, F, P, Q] +=! x[N, C, P * 2 + R - 3, Q * 2 + S - 3].pad(0) * w[F, C, R, S]"
    " where P in 112, Q in 112"
)
GATHERED = {"skeleton": "contract", "rows": [2, 3], "cols": [1], "depth": [0, 1, 2]}
GATHERED |= {"m": 128, "n": 64, "k": 32, "staged": ["", "depth"], "stages": 3, "tma": "all"}
CONFIG = json.dumps({"version": 1, "fusion": "full", "kernels": [GATHERED]})


def channels_last(*shape):
    values = np.random.default_rng(shape).integers(-1, 2, shape)
    return values.astype(ml_dtypes.bfloat16).transpose(0, 3, 1, 2)


def test_no_packed_integer_reaches_the_assembler():
    x, w = channels_last(2, 224, 224, 3), channels_last(64, 7, 7, 3)
    variant = es.op(STEM, target="cuda:sm_90", config=CONFIG)._variant(x, w)
    ptx = TritonBuilder().assembly(variant.plan[1].launches[-1], variant.context.device)
    assert "add.s16 a0, a0, b0" in ptx and "s16x2" not in ptx


@pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_gather_keeps_the_last_columns_of_its_rows(target):
    x, w = channels_last(2, 224, 224, 3), channels_last(64, 7, 7, 3)
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (3, 3), (3, 3)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), (2, 3))[:, :, ::2, ::2]
    exact = np.einsum("ncpqrs,fcrs->nfpq", windows, w.astype(np.float32), optimize=True)
    np.testing.assert_array_equal(target.call(target.op(STEM, config=CONFIG), x, w), exact)


def test_no_product_runs_on_while_its_registers_are_reloaded():
    tile = {"skeleton": "contract", "rows": [0], "cols": [1], "depth": [0], "stages": 3}
    kernels = [tile | dict.fromkeys("mnk", 64)]
    config = json.dumps({"version": 1, "fusion": "full", "kernels": kernels})
    op = es.op("c[M, N] +=! max(a[M, K], 0) * b[N, K]", target="cuda:sm_90", config=config)
    variant = op._variant(*[es.Spec("bfloat16", (1024, 1024))] * 2)
    ptx = TritonBuilder().assembly(variant.plan[1].launches[-1], device_for("cuda:sm_90"))
    (loop,) = re.findall(r"(?ms)^(\$L__BB\w+):(.*?)bra\S*\s+\1;", ptx)
    steps = re.findall(r"ldmatrix|wgmma.mma_async|wgmma.wait_group\S* \d+", loop[1])
    assert steps[0] == "ldmatrix" and "wgmma.mma_async" in steps and steps[-1].endswith(" 0")
