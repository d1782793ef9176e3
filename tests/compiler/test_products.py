"""Matrix products of every size, type and transposition, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest

SIZES = [(n, n, n) for n in (1, 2, 4, 8, 17)] + [(31, 67, 131)]
SIZES += [(16, 512, 128), (1024, 16, 256), (256, 1024, 256), (512, 256, 16)]
LAYOUTS = [("M, K", "K, N"), ("M, K", "N, K"), ("K, M", "K, N"), ("K, M", "N, K")]
TYPES = [
    "float16",
    "bfloat16",
    "float32",
    "tf32",
    "float64",
    "int8",
    "float8_e4m3fn",
    "float8_e5m2",
]
EPSILON = {"float64": 2**-52, "tf32": 2**-9, "float8_e4m3fn": 2**-12, "float8_e5m2": 2**-12}
"""Of each term. A matrix unit keeps 13 bits of a short float8 sum, tf32 10 of each side."""


def operand(rng, label, shape):
    if label == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    dtype = "float32" if label == "tf32" else getattr(ml_dtypes, label, label)
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.sampled(18)
@pytest.mark.mostly_slow(18)
@pytest.mark.parametrize("layout", LAYOUTS, ids=" by ".join)
@pytest.mark.parametrize("label", TYPES)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_product(target, size, label, layout):
    left, right = layout
    (m, n, k), rng = size, np.random.default_rng(sum(size))
    a, b = operand(rng, label, (m, k)), operand(rng, label, (k, n))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    terms = np.abs(a.astype(np.float64)) @ np.abs(b.astype(np.float64))
    text = f"c[M, N] +=! a[{left}] * b[{right}]"
    op = target.op(text, precision="tf32" if label == "tf32" else None)
    got = target.call(op, a if left == "M, K" else a.T.copy(), b if right == "K, N" else b.T.copy())
    if label == "int8":
        assert got.dtype == np.int32
        np.testing.assert_array_equal(got, exact)
    else:
        allowed = terms * EPSILON.get(label, 2**-23) * (4 if label in ("float32", "float64") else 1)
        allowed += np.abs(exact) * float(ml_dtypes.finfo(got.dtype).eps) + 2**-24 * (
            label == "float16"
        )
        assert (np.abs(got.astype(np.float64) - exact) <= allowed).all()


@pytest.mark.sampled(4)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("packed_side", ["left", "right"])
@pytest.mark.parametrize("size", [(1, 5, 8), (2, 2, 16), (17, 31, 72), (16, 512, 128)], ids=str)
@pytest.mark.parametrize("label", ["float16", "int8"])
def test_packed_int4(target, label, size, packed_side):
    (m, n, k), rng = size, np.random.default_rng(sum(size))
    x = rng.integers(-9, 9, (m, k)).astype(label)
    packed = rng.integers(-(2**31), 2**31, (n, k // 8), np.int32)
    weights = ((packed[:, :, None] >> np.arange(0, 32, 4)) & 15).reshape(n, k) - 8
    field = f"(((packed[N, K // 8] >> (K % 8 * 4)) & 15) - 8).cast(`{label}`)"
    text = (
        f"y[M, N] +=! x[M, K] * {field}"
        if packed_side == "right"
        else f"y[N, M] +=! {field} * x[M, K]"
    )
    got = target.call(text, x=x, packed=packed)
    exact = (x.astype(np.int64) @ weights.T).astype(got.dtype)
    np.testing.assert_array_equal(got, exact if packed_side == "right" else exact.T)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("scales", ["sa[0, 0] * sb[0, 0]", "sa[M, 0] * sb[N, 0]"])
def test_float8_with_scales(target, scales, bias):
    rng, rows = np.random.default_rng(1), "M" in scales
    a, b = (operand(rng, "float8_e4m3fn", (size, 96)) for size in (37, 50))
    sa, sb = (rng.random((size if rows else 1, 1), np.float32) for size in (37, 50))
    c = rng.standard_normal(50, np.float32)
    text = f"p[M, N] +=! a[M, K] * b[N, K]; y[M, N] = p[M, N] * {scales}" + " + c[N]" * bias
    got = target.call(text, a, b, sa, sb, *[c] * bias)
    exact = a.astype(np.float64) @ b.astype(np.float64).T * sa * sb.T + c * bias
    np.testing.assert_allclose(got, exact, atol=96 * 2**-12)


def test_a_guard_around_the_whole_term_hides_infinities_on_either_side(target):
    rng = np.random.default_rng(2)
    a, b = (rng.standard_normal((20, 20), np.float32) for _ in range(2))
    b[-1] = np.inf
    got = target.call("c[M, N] +=! (a[M, K] * b[K, N]).when(K <= M, 0)", a, b)
    np.testing.assert_allclose(got[:-1], np.tril(a)[:-1, :-1] @ b[:-1], atol=1e-5)
