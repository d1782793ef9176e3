"""The call path of arrays on a GPU, with the interpreter standing in for one."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.api import library
from einsmith.backends import registry
from einsmith.kernel_cache import context

pytest.importorskip("triton")

GATHER = "y[I] = table[ids[I]]"
TABLE = np.array([1, 2], np.float32)


@pytest.fixture(autouse=True)
def arrays_on_a_device(monkeypatch):
    driver = replace(registry.driver_for("cuda:interpreter"), uses_host_memory=False)
    monkeypatch.setattr(library, "HOST", library.Location("cuda", 0))
    for module in (registry, context):
        monkeypatch.setattr(module, "device_for", lambda *_: driver.device)
    monkeypatch.setattr(context, "driver_for", lambda *_: driver)


def test_scratch_comes_from_the_arrays_own_library(random):
    op = es.op("p[I, J] +=! a[I, K] * a[K, J]; q[I, J] +=! p[I, K] * p[K, J]; r[J] >=! q[I, J]")
    a = random(40, 40) / 7
    assert_allclose(op(a), np.linalg.matrix_power(a, 4).max(0), atol=1e-5)
    assert op._variant(a).artifact.scratch


def test_a_fault_waits_for_the_next_call_of_its_own_op():
    op, other = es.op(GATHER), es.op(GATHER)
    op(TABLE, np.array([0, 2]))
    assert_array_equal(other(TABLE, np.array([1, 0])), [2, 1])
    with pytest.raises(IndexError, match=r"table.*earlier call"):
        op(TABLE, np.array([0, 1]))
    assert_array_equal(op(TABLE, np.array([1, 0])), [2, 1])
    es.synchronize()


def test_a_fault_outlives_its_op():
    es.op(GATHER)(TABLE, np.array([0, 10**12]))
    gc.collect()
    with pytest.raises(IndexError, match="table"):
        es.synchronize()
    es.synchronize()
