"""Programs that take an export through products, threads, math, narrow types and faults."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.export.caller import Refused


def attention_like(bench):
    text = """
    s[M, N] +=! q[M, D] * k[N, D]
    top[M] >=! s[M, N] * scale
    total[M] +=! exp(s[M, N] * scale - top[M])
    p[M, N] = exp(s[M, N] * scale - top[M]) / total[M]
    """
    random = np.random.default_rng(0)
    k = random.standard_normal((90, 40), np.float32)
    sample = {"q": np.empty((700, 40), np.float32), "k": k, "scale": 1.0}
    folder = bench.export(text, sample, dynamic={"q": [0]})
    for rows in (500, 3):
        q, p = random.standard_normal((rows, 40), np.float32), np.empty((rows, 90), np.float32)
        bench.call(folder, q=q, k=k, scale=0.25, p=p)
        weights = np.exp(q.astype(np.float64) @ k.T * 0.25)
        assert_allclose(p, weights / weights.sum(1, keepdims=True), rtol=2e-5)


def narrow_scatter(bench):
    random = np.random.default_rng(1)
    arrays = {
        "sums": random.integers(-9, 9, (7, 21)).astype(np.float32),
        "ids": random.integers(0, 7, 50),
        "a": random.integers(-9, 9, (50, 21)).astype(np.float16),
        "b": (random.integers(-9, 9, 21) / 4).astype(ml_dtypes.bfloat16),
    }
    folder = bench.export("sums[ids[I], J] +=. a[I, J].cast(float32) * b[J].cast(float32)", arrays)
    expected = arrays["sums"].astype(np.float64)
    np.add.at(expected, arrays["ids"], arrays["a"] * arrays["b"].astype(np.float64))
    bench.call(folder, **arrays)
    assert_array_equal(arrays["sums"], expected)
    arrays["ids"][9] = 7
    with pytest.raises(Refused, match="sums"):
        bench.call(folder, **arrays)


SAMPLES = [attention_like, narrow_scatter]
