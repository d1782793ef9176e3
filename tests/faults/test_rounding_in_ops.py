"""In an op, a test of a fused 16-bit value sees it as it would be stored."""

import numpy as np
import pytest


def test_an_overflowed_product_is_infinite(target):
    x = np.full((16, 16), 200, "float16")
    text = "p[M, N] +=! x[M, K] * x[N, K]; y[M, N] = 0 if isinf(p[M, N]) else p[M, N]"
    assert not target.call(text, x).any()


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("t[I] >= 1 / 3", lambda t: t >= t.dtype.type(1 / 3)),
        ("t[I] == x[I] / 3 * 1.0001", lambda t: t == t),
        ("isfinite(t[I] * 100000)", lambda t: t < 0.65),
        ("floor(t[I] * 2.9999)", lambda t: np.round(t * 3)),
        ("(t[I] * 2.9999).cast('int32')", lambda t: np.round(t * 3)),
        ("sign(t[I] * 1e-9)", np.zeros_like),
        ("not t[I] * 1e-9", np.ones_like),
        ("1 if t[I] * 1e-9 else 0", np.zeros_like),
    ],
)
def test_a_test_sees_the_rounded_value(target, test, expected):
    x = np.float16([1, 2, 3, 6])
    found = target.call(f"t[I] = x[I] / 3; y[I] = {test}", x)
    np.testing.assert_array_equal(found, expected(x / np.float16(3)))


def test_the_first_of_values_that_round_alike_is_the_largest(target):
    x = np.float16([0, 0.25, 0.5])
    assert target.call("y[] argmax=! x[I] + 2048", x) == 0
