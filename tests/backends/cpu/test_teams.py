"""One team of threads runs the kernels of a call."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einsmith as es
from tests.model.sources import Written, model_of, normal

STEPS = """
a[I, J] = x[J, I] + 1
s[J] +=! a[I, J] * a[I, 511 - J]
total[] +=! s[J]
y[I, J] = a[511 - I, J] + s[I] - total[]
"""
CONFIG = """{"version": 1, "fusion": "none", "kernels": [
    {"skeleton": "map", "rows": [0], "cols": [1], "m": 5, "n": 512},
    {"skeleton": "reduce", "cols": [0], "n": 256},
    {"skeleton": "reduce", "depth": [0], "k": 64, "threaded": false},
    {"skeleton": "map", "rows": [0], "cols": [1], "m": 1, "n": 64}]}"""


def is_right(op, seed):
    x = np.random.default_rng(seed).integers(-9, 9, (512, 512), np.int32)
    a = x.T + 1
    s = (a * a[:, ::-1]).sum(0)
    return bool((op(x) == a[::-1] + s[:, None] - s.sum()).all())


def test_each_kernel_sees_all_of_the_one_before_from_any_thread():
    op = es.op(STEPS, config=CONFIG)
    assert is_right(op, 0)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda seed: is_right(op, seed), range(12)))


@pytest.mark.parametrize("limit", ["1", "7"])
def test_more_threads_than_cores_and_a_team_that_comes_short(limit, monkeypatch):
    monkeypatch.setenv("EINSMITH_NUM_THREADS", "7")
    monkeypatch.setenv("OMP_THREAD_LIMIT", limit)
    script = f"from {__name__} import *; op = es.op(STEPS, config=CONFIG)\n"
    script += "assert all(is_right(op, seed) for seed in range(5))"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def layers():
    """A model whose kernels have threads, with an input and its exact result."""
    w, x = (normal(*shape).round() for shape in [(256, 256), (512, 256)])

    def build(b, x):
        return b.call("mm", b.call("relu", b.call("mm", x, b.constant(w))), b.constant(w))

    return model_of(Written(build, [("x", "float32", x.shape)])), x, np.maximum(x @ w, 0) @ w


def test_callers_of_a_model_at_once_and_after_its_threads_have_slept():
    model, x, expected = layers()
    assert (model(x) == expected).all()
    time.sleep(0.1)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: (model(x) == expected).all(), range(30)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_a_model():
    model, x, expected = layers()
    model(x)
    if not (child := os.fork()):
        os._exit(int((model(x) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0
