"""Too slow for every change: `make test TESTS='tests/*/soak.py'`."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import einsmith as es
from tests.runtime.test_threads import GATHERED
from tests.store.test_stress import Child, is_right, tune, tuned_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def footprint():
    """Python's objects, resident bytes, open files and mappings."""
    gc.collect()
    own = Path("/proc/self")
    resident = int((own / "statm").read_text().split()[1]) * 4096
    counts = len(list((own / "fd").iterdir())), len((own / "maps").read_text().splitlines())
    return np.array([sys.getallocatedblocks(), resident, *counts])


def test_nothing_grows_over_a_million_calls():
    """Nine in ten take the shortest path. The rest have scratch, a fault word and a scalar."""
    plain, gathered = es.op("y[I] = x[I] + 1"), es.op(GATHERED, inputs=["x", "ids", "alpha"])
    x, ids, out = np.ones((7, 12), np.float32), np.arange(5), np.empty(5, np.float32)
    row = x[0]

    def call(thousands):
        for _ in range(thousands):
            for _ in range(900):
                plain(row)
            for alpha in range(49):
                gathered(x, ids, alpha + 0.5)
                gathered(x, ids, alpha + 0.5, out=out)
            gathered(x, ids[::-1], 0.5)
            try:
                gathered(x, ids + 5, 0.5)
            except IndexError:
                continue
            raise AssertionError("the index was not checked")

    def references():
        return [sys.getrefcount(each) for each in (x, row, ids, out)]

    call(10)
    before, held, nones = footprint(), references(), sys.getrefcount(None)
    call(1000)
    grown = footprint() - before
    assert (grown <= [500, 2**20, 0, 2]).all(), grown
    assert references() == held and abs(sys.getrefcount(None) - nones) < 500


def test_eight_processes_build_and_tune_at_once():
    def work(rows):
        assert is_right(30)
        tune(rows)
        assert is_right(rows)

    tune(2)
    children = [Child(work, rows) for rows in range(3, 11)]
    assert [child.result() for child in children] == [[]] * 8
    assert tuned_rows() == list(range(2, 11)) and all(map(is_right, range(3, 11)))
