"""Reductions whose state is a tuple, split over blocks."""

import numpy as np
import pytest

from tests.plan.plans import compiler_for, normal, run

MAXIMUM = "top[I] >=! x[I, K];"
LOGSUMEXP = MAXIMUM + "z[I] +=! exp(x[I, K] - top[I]); y[I] = top[I] + log(z[I])"
GUARDED = (
    MAXIMUM + "c[I] = 0 if abs(top[I]) == inf else top[I];"
    "z[I] +=! exp(x[I, K] - c[I]); y[I] = c[I] + log(z[I])"
)
MEAN = MAXIMUM + "e[I, K] = exp(x[I, K] - top[I]); z[I] +=! e[I, K]; u[I] +=! e[I, K] * w[K];"
MEAN += "y[I] = u[I] / z[I]"
ARGMAX, ARGMIN = "y[I] argmax=! x[I, K]", "y[I] argmin=! x[I, K]"


def hard_rows():
    x = np.round(normal(0, x=(9, 1000))["x"] * 3)
    x[1, 700:] += 500
    x[2, :600], x[3], x[4] = -np.inf, -np.inf, -1e30
    x[5, 300:] = -np.inf
    x[5, :300] -= 1000
    x[6, [400, 900]], x[7, [555, 999]] = np.inf, np.nan
    return x


def split(target, text, parts, **arrays):
    return run(target, text, arrays, split=parts, depth=(0,), k=64, unroll=1)


@pytest.mark.parametrize("text", [LOGSUMEXP, GUARDED, MEAN, ARGMAX])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_one_long_row_is_one_split_group(target, text):
    shapes = {"x": (1, 1 << 23)} | ({"w": (1 << 23,)} if text is MEAN else {})
    compiler = compiler_for(text, target, **shapes)
    (schedule,) = compiler.default().schedules
    assert schedule.split > 1 or compiler.device.units == 1


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("text", [LOGSUMEXP, GUARDED, MEAN])
def test_sums_of_exponentials_give_what_the_whole_row_does(target, text):
    """The last of the parts has no terms."""
    x, w = hard_rows(), normal(1, w=(1000,))["w"]
    top = x.astype(float).max(1, keepdims=True)
    shift = np.where(np.isinf(top), 0, top) if text is GUARDED else top
    with np.errstate(all="ignore"):
        e = np.exp(x - shift)
        exact = e @ w / e.sum(1) if text is MEAN else shift[:, 0] + np.log(e.sum(1))
    found = split(target, text, 7, x=x, **{"w": w} if text is MEAN else {})
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_sum_ends_its_loop_at_a_length_from_data(target, parts):
    text, x = "y[I, C] +=! x[I, K, C].when(K < n[I], 0)", normal(2, x=(5, 150, 24))["x"]
    n = np.array([0, 1, 77, 400, -(2**63)])
    exact = np.where(np.arange(150)[:, None] < n[:, None, None], x.astype(float), 0).sum(1)
    tile = {"rows": (), "cols": (1,), "depth": (), "m": 1, "n": 32, "k": 1, "repeat": 1}
    found = run(target, text, {"x": x, "n": n}, split=parts, unroll=4, **tile)
    np.testing.assert_allclose(found, exact, atol=1e-5)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(("text", "exact"), [(ARGMAX, np.argmax), (ARGMIN, np.argmin)])
def test_the_first_extreme_or_nan_wins(target, text, exact):
    x = hard_rows()
    np.testing.assert_array_equal(split(target, text, 7, x=x), exact(x, 1))
    np.testing.assert_array_equal(split(target, text, 7, x=x > 9), exact(x > 9, 1))
