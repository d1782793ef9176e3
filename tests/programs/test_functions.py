"""Activations, constant powers and `uniform`, on each target."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from scipy import special, stats

import einsmith as es
from einsmith.autodiff.derive import derive
from einsmith.language.parse import parse
from tests.language.typed import describe, result
from tests.lower.test_fast_math import evaluated, every, worst

ACTIVATIONS = {
    "gelu(x[I])": lambda x: x * special.ndtr(x),
    "gelu_tanh(x[I])": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "silu(x[I])": lambda x: x * special.expit(x),
    "softplus(x[I])": lambda x: np.logaddexp(x, 0),
    "normcdf(x[I])": special.ndtr,
}
EXPONENTS = (1.5, -1.5, 2.5, -2.5, 0.25, -0.25, 0.75, -0.75, -1.25, 5, 6, -3, -4, -7, -12)
POWERS = {f"x[I] ** {y}": lambda x, y=y: np.power(x, y) for y in EXPONENTS}
SPECIALS = [0.0, -0.0, 1, -1, -2.5, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_activations_are_good_to_their_last_place(target, dtype):
    errors = worst(target, ACTIVATIONS, every(dtype))
    assert not {term: error for term, error in errors.items() if error > 1}


@pytest.mark.every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_keep_their_relative_accuracy_in_the_tails(target, dtype):
    x = np.array([*np.linspace(-9, 9, 300), *np.linspace(-80, 80, 99), 1e30, *SPECIALS], dtype)
    info, wide = np.finfo(dtype), x.astype(float)
    with np.errstate(all="ignore"):
        pairs = zip(ACTIVATIONS.items(), evaluated(target, ACTIVATIONS, x=x), strict=True)
        for (term, function), got in pairs:
            # A tail like exp(-t) magnifies the rounding of t by t.
            exact = function(wide)
            allowed = (8 + 3 * np.clip(-np.log(abs(exact)), 0, 750)) * info.eps * abs(exact)
            is_close = abs(got - exact) <= allowed + 128 * info.tiny
            is_right = is_close | (got == exact) | (np.isnan(got) & np.isnan(exact))
            assert is_right.all(), (term, x[~is_right])


@pytest.mark.every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_powers_keep_pow_s_special_cases_and_range(target, dtype):
    info = np.finfo(dtype)
    sizes = 2.0 ** np.random.default_rng(0).uniform(info.minexp, info.maxexp - 1, 2000)
    x = np.array([*SPECIALS, *sizes, *sizes**0.08, *-(sizes[:99] ** 0.1)], dtype)
    with np.errstate(all="ignore"):
        for y, got in zip(EXPONENTS, evaluated(target, POWERS, x=x), strict=True):
            exact = np.power(x.astype(np.longdouble), y).astype(dtype)
            np.testing.assert_allclose(got, exact, 7 * info.eps, info.tiny, err_msg=str(y))
            assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all(), y


def test_a_subnormal_power_is_not_flushed_on_the_cpu():
    x = np.float32([1e27, 1e10, 1e-30])
    np.testing.assert_allclose(es.op("y[I] = x[I] ** -1.5")(x[:1]), 1e-27**1.5, 1e-3)
    np.testing.assert_allclose(es.op("y[I] = x[I] ** -4")(x[1:]), [1e-40, np.inf], 1e-3)


def test_a_constant_power_and_its_gradient_call_no_pow():
    text, x = "y[I] = x[I] ** -1.5", es.Spec("float32", (64,))
    gradient = derive(parse(text), {"x": describe("x", (64,))}, {}, ["x"], ["y"]).parsed
    for target in ("cpu", "cuda:sm_90"):
        assert "pow" not in es.op(text, target=target).source(x)
        assert "pow" not in es.op(gradient.text, target=target).source(x, x)
    assert "pow" in es.op("y[I] = x[I] ** -1.6").source(x)


def philox(key, counter):
    """From the paper, on Python's integers."""
    words = [counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]
    keys = [key & 0xFFFFFFFF, key >> 32]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


def uniform(*arguments):
    *leading, last = arguments
    key, *between = [each % 2**64 for each in leading] or [0]
    stream = between.pop() if between else 0
    for first, second in itertools.zip_longest(between[::2], between[1::2], fillvalue=2**63):
        words = philox(key, second << 64 | first)
        key = words[1] << 32 | words[0]
    block = (last // 4 + (min(len(leading), 2) << 62)) % 2**64
    return (philox(key, stream << 64 | block)[last % 4] >> 8) / 2**24


@pytest.mark.every_target
def test_uniform_has_the_same_bits_everywhere(target):
    assert philox(0, 0)[0] == 0x6627E8D5  # Random123's first known answer
    text = """
        a[I, J] = uniform(seed, I, J) where I in 3, J in 37
        b[I, J] = uniform(seed, 7, I, n[J], J - 9) where I in 3
        c[J] = uniform(n[J]) - uniform(5, 1, 2, J * 2 ** 33)
    """
    n = np.random.default_rng(0).integers(-(2**63), 2**63, 37)
    op = target.op(text, outputs=["a", "b", "c"])
    for seed in (0, -3, 2**63 - 1):
        wanted = (
            [[uniform(seed, i, j) for j in range(37)] for i in range(3)],
            [[uniform(seed, 7, i, int(n[j]), j - 9) for j in range(37)] for i in range(3)],
            [uniform(int(n[j])) - uniform(5, 1, 2, j << 33) for j in range(37)],
        )
        for got, exact in zip(target.call(op, seed=seed, n=n), wanted, strict=True):
            np.testing.assert_array_equal(got, np.float32(exact), strict=True)
        np.testing.assert_array_equal(result(text, seed=seed, n=n), wanted[2])
    assert len(op._calls) == 1  # a new seed needs no new kernel


def test_uniform_is_even_and_independent_along_each_argument():
    op = es.op("u[S, H, I, J] = uniform(S, H, I, J) where S in 8, H in 8, I in 64, J in 64")
    u = op().astype(float)
    assert u.min() >= 0 and u.max() < 1
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-4
    for dim, lag in itertools.product(range(4), (1, 2, 4)):
        along = np.moveaxis(u, dim, 0).reshape(-1, 2, lag, u.size // u.shape[dim])
        pairs = np.histogram2d(along[:, 0].ravel(), along[:, 1].ravel(), 16, [(0, 1)] * 2)[0]
        assert stats.chisquare(pairs.ravel()).pvalue > 1e-4, (dim, lag)
    assert abs(np.corrcoef(u.ravel(), u.swapaxes(2, 3).ravel())[0, 1] - 1 / 64) < 0.01


def test_calls_of_uniform_with_more_arguments_are_other_streams():
    calls = (f"uniform({'0, ' * count}I)" for count in range(6))
    streams = [result(f"u[I] = {call} where I in 9").tobytes() for call in calls]
    assert len(set(streams)) == 6
