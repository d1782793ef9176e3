"""Tunes a dense layer with its bias and activation as one fused program, beside NumPy."""

import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np

import einsmith as es

PROGRAM = """\
p[M, N] +=! x[M, K] * w[N, K]
h[M, N] = p[M, N] + b[N]
y[M, N] = h[M, N] * sigmoid(h[M, N])"""

random = np.random.default_rng(0)
x = random.standard_normal((2048, 128), np.float32)
w = random.standard_normal((1024, 128), np.float32) / 8
b = random.standard_normal(1024, np.float32)
layer = es.op(PROGRAM)


def with_numpy() -> object:
    h = x @ w.T + b
    return h / (1 + np.exp(-h))


def milliseconds(function: Callable[[], object]) -> float:
    time.sleep(0.2)  # the other library's idle threads spin for a while
    return statistics.median(timeit.repeat(function, number=1, repeat=30)) * 1e3


print(PROGRAM, end="\n\n")
print(layer.tune(x, w, b, seconds=10), end="\n\n")
print(layer.explain(x, w, b), end="\n\n")
np.testing.assert_allclose(layer(x, w, b), np.asarray(with_numpy()), rtol=1e-4, atol=1e-4)
theirs, ours = milliseconds(with_numpy), milliseconds(lambda: layer(x, w, b))
print(f"NumPy     {theirs:7.2f} ms")
print(f"Einsmith  {ours:7.2f} ms: {theirs / ours:.1f} times as fast, with the same result")
