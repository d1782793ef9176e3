"""Small forms of the faults that the fuzzer has found."""

import json

import numpy as np


def test_a_staged_copy_keeps_the_padding_of_an_index_from_data(target):
    text = "y[I, J] +=! x[rows[J], K - 1].pad(1) * w[I, K]"
    x, rows, w = np.full((3, 15), 2, np.float32), np.arange(-1, 9), np.ones((4, 16), np.float32)
    plain = json.loads(target.op(text).variant(x, rows, w).plan[0].to_text())
    for staged in (["pad", "pad"], ["lane", "lane"]):
        config = {**plain, "kernels": [{**plain["kernels"][-1], "staged": staged}]}
        got = target.call(target.op(text, config=json.dumps(config)), x, rows, w)
        assert got[0].tolist() == [16, 31, 31, 31] + [16] * 6


def test_an_axis_whose_step_is_another_axis_or_data(target):
    x, steps = np.arange(40, dtype=np.float32), np.array([3, 0, 2])
    i, j = np.ogrid[:3, :5]
    table = target.call("y[I, J] = x[I * J] where I in 3, J in 5", x)
    assert np.array_equal(table, i * j)
    sums = target.call("y[I] +=! x[steps[I] * J] where J in 5", x, steps)
    assert np.array_equal(sums, steps * 10)
