"""The portable helpers, which HIP uses for nearly everything, against the C library's."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.codegen.formats import FORMATS
from einsmith.ir.operations import BINARY_MATH, UNARY_MATH

random = np.random.default_rng(0)

HIP = "rocm:gfx942"
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, -3.0, np.inf, -np.inf, np.nan]
SPELLINGS = {"mod": "x[I] % y[I]", "pow": "x[I] ** y[I]"}
MEANINGS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "pow": np.power,
}


def samples(dtype, count=3000):
    """Every magnitude, the usual ones, those near 1, and those near multiples of pi / 2."""
    any_bits = random.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    usual = random.standard_normal(count) * 2.0 ** random.integers(-4, 10, count)
    near_one = 1 + random.standard_normal(count) * 2.0 ** random.integers(-30, 0, count)
    turns = np.pi / 2 * random.integers(0, 2 ** random.integers(2, 30, count))
    return random.permutation(np.concatenate([any_bits, usual, near_one, turns], dtype=dtype))


def results(target, terms, **arrays):
    text = "; ".join(f"out{at}[I] = {term}" for at, term in enumerate(terms))
    return es.op(text, outputs=[f"out{at}" for at in range(len(terms))], target=target)(**arrays)


def roundoffs(got, exact):
    """The largest error, in half last places of the result's type."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    error = abs(got - exact) / np.maximum(abs(exact), info.tiny * 4) / (info.eps / 2)
    error[(got == rounded) | (np.isnan(got) & np.isnan(rounded))] = 0
    return np.nan_to_num(error, nan=np.inf).max()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_good_to_a_few_last_places(on_cpu, dtype):
    names = sorted((UNARY_MATH | BINARY_MATH | {"pow", "mod"}) - {"div"})
    calls = (f"{n}(x[I], y[I])" if n in BINARY_MATH else f"{n}(x[I])" for n in names)
    terms = [SPELLINGS.get(name, call) for name, call in zip(names, calls, strict=True)]
    with np.errstate(all="ignore"):
        x = np.concatenate([np.repeat(EDGES, len(EDGES)), samples(dtype)], dtype=dtype)
        y = np.concatenate([np.tile(EDGES, len(EDGES)), samples(dtype)], dtype=dtype)
        errors = {}
        for name, term, got in zip(
            names, terms, results(on_cpu(HIP), terms, x=x, y=y), strict=True
        ):
            meaning = MEANINGS.get(name) or getattr(np, re.sub("^a", "arc", name))
            exact = meaning(*(each.astype(np.longdouble) for each in (x, y)[: 1 + ("y[" in term)]))
            errors[name] = roundoffs(got, exact)
            zeros = (exact == 0) & (got == 0)
            assert np.array_equal(np.signbit(got[zeros]), np.signbit(exact[zeros])), name
    assert {name: error for name, error in errors.items() if error > 10} == {}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_floor_and_never_trap(on_cpu, dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, 8, 31, 32, 63, 64, -1, -2, -7]).astype(dtype)
    edges = np.concatenate([edges, np.array([info.min, info.max], dtype)])
    x, y = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    signs = ["+", "-", "*", "//", "%", "<<", ">>"]
    terms = [*(f"x[I] {sign} y[I]" for sign in signs), "-x[I]", "abs(x[I])", "x[I] ** (y[I] & 63)"]
    with np.errstate(all="ignore"):
        wanted = [x + y, x - y, x * y, x // y, x % y, x << y, x >> y, -x, abs(x), x ** (y & 63)]
    for term, got, exact in zip(terms, results(on_cpu(HIP), terms, x=x, y=y), wanted, strict=True):
        np.testing.assert_array_equal(got, exact, term)


def test_narrow_floats_round_to_nearest_even_and_come_back(on_cpu):
    kinds = [dtype.numpy for dtype in FORMATS]
    halves = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        exact = np.concatenate([halves.view(each) for each in kinds[:2]], dtype=np.float32)
        middles = (exact.view(np.uint32)[:, None] + np.uint32([0, 1, 1 << 12, 1 << 15])).ravel()
        x, target = middles.view(np.float32), on_cpu(HIP)
        terms = [f"x[I].cast(`{kind.name}`)" for kind in kinds]
        for kind, got in zip(kinds, results(target, terms, x=x), strict=True):
            np.testing.assert_array_equal(
                got.astype(float), x.astype(kind).astype(float), kind.name
            )
        codes = {f"x{at}": halves.astype(f"u{k.itemsize}").view(k) for at, k in enumerate(kinds)}
        terms = [f"{name}[I].cast(`float32`)" for name in codes]
        for code, got in zip(codes.values(), results(target, terms, **codes), strict=True):
            np.testing.assert_array_equal(got, code.astype(np.float32), code.dtype.name)


def test_a_double_is_rounded_once(on_cpu):
    x = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, -(1 + 3 * 2**-8 - 2**-40)])
    (got,) = results(on_cpu(HIP), ["x[I].cast(`bfloat16`)"], x=x)
    assert got.dtype == ml_dtypes.bfloat16
    assert got.astype(float).tolist() == [1 + 2**-7, 1, -(1 + 2**-7)]
