"""One op under many threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es

GATHERED = "t[I] +=! x[ids[I], J]; y[I] = t[I] + t[(I + 1) % I.val()] * alpha"


def expected(x, ids, alpha):
    t = x[ids].sum(axis=1)
    return t + np.roll(t, -1) * alpha


@pytest.fixture
def eager_switches():
    """Threads are switched between any two bytecodes that allow it."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.usefixtures("eager_switches")
def test_threads_meet_a_cold_op_while_it_is_tuned_and_each_gets_its_own_result():
    op, count = es.op(GATHERED, inputs=["x", "ids", "alpha"], dynamic=True), 16
    start, tuned = threading.Barrier(count + 1), threading.Event()

    def call(seed):
        random = np.random.default_rng(seed)
        start.wait()
        calls = 0
        while calls < 60 or not tuned.wait(0.5):
            calls += 1
            rows, kind = int(random.integers(2, 9)), (np.float32, np.int32)[seed % 2]
            x, ids = random.integers(-99, 99, (7, 12)).astype(kind), random.integers(0, 7, rows)
            if seed % 4 == 0 and calls % 5 == 0:
                ids[-1] = 7
                with pytest.raises(IndexError):
                    op(x, ids, seed)
            else:
                out = np.empty(rows, np.int64) if seed % 4 == 3 else None
                assert_array_equal(op(x, ids, seed, out=out), expected(x, ids, seed))

    with ThreadPoolExecutor(count) as threads:
        callers = [threads.submit(call, seed) for seed in range(count)]
        start.wait()
        try:
            op.tune(np.ones((7, 12), np.float32), np.arange(5), 2, trials=2, in_process=True)
        finally:
            tuned.set()
        for caller in callers:
            caller.result()
