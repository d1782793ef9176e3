"""Chains whose masks move a block at a time, whatever the tiles' sides."""

import numpy as np
import pytest

ATTENTION = """
s[B, I, J] +=! q[B, I, D] * k[B, J, D]
p[B, I, J] = exp(s[B, I, J] * 0.25).when(live[B] and ({mask}), 0)
y[B, I, E] +=! p[B, I, J] * v[B, J, E].when(live[B], 0)
"""
MASKS = {
    "J // 48 <= I // 48": lambda i, j, first: j // 48 <= i // 48,
    "first[I // 48] <= J // 32 and J // 32 < first[I // 48] + 3": (
        lambda i, j, first: (first[i // 48] <= j // 32) & (j // 32 < first[i // 48] + 3)
    ),
    "J <= I and (first[I // 48] * 32 <= J or (I + J) % 3 == 0)": (
        lambda i, j, first: (j <= i) & ((first[i // 48] * 32 <= j) | ((i + j) % 3 == 0))
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mask", MASKS)
def test_each_matches(mask, target):
    random, rows = np.random.default_rng(0), 330
    q, k, v = random.standard_normal((3, 2, rows, 16), np.float32)
    v[1] = np.nan
    given = {"q": q, "k": k, "v": v, "live": np.array([True, False])}
    first = np.array([0, 5, -2, 9, 1, 30, 4], np.int32)
    given |= {"first": first} if "first" in mask else {}
    y = target.call(ATTENTION.format(mask=mask), **given)
    visible = MASKS[mask](*np.ogrid[:rows, :rows], first)
    expected = (np.exp(q[0].astype(float) @ k[0].T / 4) * visible) @ v[0]
    np.testing.assert_allclose(y, [expected, 0 * expected], atol=2e-5 * abs(expected).max())
