"""The kernels of graphs and eager operators keep their tuning records as an op's do."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.api.plan_function import PlanCallable
from einsmith.kernel_cache.batch import build_kernels
from einsmith.kernel_cache.context import BuildContext
from einsmith.kernel_cache.program_kernel import ProgramKernel
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.store.store import default_store
from einsmith.tune import measurer
from einsmith.tune.budget import Budget
from einsmith.tune.pool import LocalPool, own_devices

X = np.arange(24 * 40, dtype=np.float32).reshape(24, 40)


def found():
    program = es.op("y[I] +=! x[I, J]")._variant(X).program
    kernel = ProgramKernel(BuildContext.on("cpu"), program, "an outline", "row sums")
    kernel.find_record()
    return kernel


def tune(kernel):
    with closing(LocalPool("cpu", own_devices("cpu", 0, None), in_process=True)) as pool:
        return kernel.tune(pool, Budget.start(None, 1), lambda share, note: None)


def assert_right(kernel):
    assert not build_kernels([kernel])
    assert_array_equal(PlanCallable(LaunchPlan.of(kernel.artifact), "cpu")(X)[0], X.sum(1))


def test_a_second_ctrl_c_keeps_the_search_and_the_record_before_it(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    tune(found())
    store = default_store()
    (first,) = store.records()
    first = replace(first, config=first.config.replace("full", "none"), seconds=1.0)
    store.put_record(first)
    kernel = found()
    kernel.use_record(None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measurer.Measurer, "audit", interrupted)
        tune(kernel)
    (unchecked,) = store.records()
    assert (unchecked.stamp, unchecked.reserve) == ("", first) and kernel.record == unchecked
    assert_right(kernel)
    assert store.records() == [replace(unchecked, stamp=first.stamp, reserve=None)]


def test_a_wrong_record_gives_way_to_its_reserve():
    tune(found())
    store = default_store()
    (record,) = store.records()
    reserve = replace(record, config=record.config.replace("full", "none"), stamp="older")
    store.put_record(replace(record, config="{}", stamp="older", reserve=reserve))
    kernel = found()
    with pytest.warns(es.StoreWarning, match="row sums gives way to a slower one"):
        assert_right(kernel)
    assert kernel.is_tuned and kernel.artifact.config == reserve.config
    assert store.records() == [replace(reserve, stamp=record.stamp)]


def test_a_record_that_does_not_build_leaves_the_default():
    tune(found())
    store = default_store()
    store.put_record(replace(store.records()[0], config="{}"))
    kernel = found()
    with pytest.warns(es.StoreWarning, match="row sums is kept, but no longer used"):
        assert_right(kernel)
    assert kernel.record is None and not kernel.is_tuned
