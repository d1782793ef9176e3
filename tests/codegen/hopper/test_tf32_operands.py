"""TF32 on each path of the pipeline, against exact products of operands rounded to nearest."""

import re
from dataclasses import replace

import numpy as np
import pytest

from einsmith.backends.cuda.nvrtc import NvrtcBuilder
from einsmith.backends.registry import device_for
from tests.codegen.hopper.cases import CASES, LARGE, TWO_TEAMS, Case, product, tile
from tests.codegen.hopper.emulation import emulated
from tests.codegen.hopper.test_kernels import ON_THE_GPU, assert_right_and_repeatable, hopper

__all__ = ["hopper"]


def nearest(values):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 2**11), exponent - 11)


def in_tf32(case, operands="xw", **schedule):
    def exact(**arrays):
        return case.exact(**{n: nearest(x) if n in operands else x for n, x in arrays.items()})

    return replace(
        case,
        exact=exact,
        schedule=case.schedule | schedule,
        dtype=np.float32,
        options=case.options | {"precision": "tf32"},
        tolerance=2**-15,
    )


TF32_CASES = {
    "product": in_tf32(product("MK", "NK", LARGE, tile(128, 128, 32, **TWO_TEAMS)), "ab"),
    "transposed result": in_tf32(product("MK", "NK", LARGE, tile(128, 96, 32, 8, rows=(1,))), "ab"),
    "left across": in_tf32(
        product("KM", "NK", LARGE, tile(256, 96, 32, 8, rows=(0,), staged=())), "ab"
    ),
    "right across": in_tf32(
        product("MK", "KN", LARGE, tile(64, 208, 16, rows=(1,), staged=(), **TWO_TEAMS)), "ab"
    ),
    "pointwise": in_tf32(
        Case(
            "y[N, F, P] +=! x[N, C, P] * w[F, C]",
            {"x": (37, 72, 44), "w": (88, 72)},
            lambda x, w: w @ x,
            tile(128, 96, 32, 8, rows=(0, 2), staged=(), row_box=(8, 16)),
        )
    ),
    "convolution": in_tf32(CASES["convolution"], k=32),
    "strided convolution": in_tf32(CASES["strided convolution"], k=32),
    "window channels last": in_tf32(CASES["window channels last"], k=16),
    "window dilated": in_tf32(CASES["window dilated"], k=16),
    "window strided": in_tf32(CASES["window strided"], k=8),
    "window grouped": in_tf32(CASES["window grouped"]),
    "window of few channels": in_tf32(CASES["window of few channels"]),
}


@pytest.mark.sampled(5)
@pytest.mark.mostly_slow(10)
@pytest.mark.parametrize("name", TF32_CASES)
def test_each_builds_with_its_products_left_asynchronous(name):
    case = TF32_CASES[name]
    launches = case.op("cuda:sm_90")._variant(case.arrays()).plan[1].launches
    (source,) = (each for each in launches if "f32.tf32.tf32" in each.text)
    _, log = NvrtcBuilder().compile(source, device_for("cuda:sm_90"))
    assert "serialized" not in log and "ignored" not in log
    assert re.search(r"\b0 bytes spill stores", log)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("name", ["left across", "pointwise"])
def test_an_operand_that_lies_across_is_right_on_an_emulated_block(name):
    case = TF32_CASES[name]
    arrays = case.arrays({"a": (72, 300), "b": (100, 72)} if "a" in case.shapes else None)
    small = replace(case, shapes={name: each.shape for name, each in arrays.items()})
    with emulated() as target:
        case.check(small.op(target)(**arrays), arrays)


@ON_THE_GPU
@pytest.mark.parametrize("name", TF32_CASES)
def test_each_is_right_and_repeats_its_bits(hopper, name):
    assert_right_and_repeatable(hopper, TF32_CASES[name])
