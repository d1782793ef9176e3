"""Replays whose small tensors move. Host memory and closures stand in for a GPU and its graphs."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from einsmith.runtime.replay import Replayer
from einsmith.runtime.static_buffers import PlanOperand, StaticBuffers
from tests.runtime.recorder import Recorder

WIDTH = 8


def _at(address):
    return np.ctypeslib.as_array((ctypes.c_double * WIDTH).from_address(address))


class Loop(Recorder):
    """Each step adds a new token to a cache in place, and gives a new result through scratch."""

    def __init__(self, token_bytes=8 * WIDTH, launches=10):
        super().__init__()
        self.copies = self.stream = 0
        self.kept, self.cache, self.expected = [], np.zeros(WIDTH), np.zeros(WIDTH)
        self.random = np.random.default_rng(0)
        operands = [
            PlanOperand(token_bytes, is_input=True),
            PlanOperand(8 * WIDTH, is_input=True, is_pinned=True),
            PlanOperand(8 * WIDTH, is_output=True),
            PlanOperand(8 * WIDTH),
        ]
        static = StaticBuffers(lambda: operands, launches, self.allocate, lambda: self.stream)
        self.replayer = Replayer(self.launch, self, static)

    @staticmethod
    def launch(token, cache, result, scratch):
        _at(cache)[:] += _at(token)
        _at(scratch)[:] = _at(cache) * _at(token)
        _at(result)[:] = _at(scratch) + 1

    def allocate(self, size):
        array = np.full(size // 8, np.nan)
        return array.ctypes.data, array

    def copy(self, target, source, size):
        self.copies += 1
        ctypes.memmove(target, source, size)

    def run(self, steps):
        """It keeps every array, so that no address comes twice and no result may change."""
        for _ in range(steps):
            token, result, scratch = self.random.normal(size=(3, WIDTH))
            arrays = token, self.cache, result, scratch
            self.expected = self.expected + token
            self.kept.append((result, self.expected * token + 1, arrays))
            self.replayer.run(tuple(each.ctypes.data for each in arrays), ())
        assert_array_equal(self.cache, self.expected)
        for result, expected, _ in self.kept:
            assert_array_equal(result, expected)


def test_one_graph_serves_tokens_and_results_that_keep_moving():
    loop = Loop()
    loop.run(40)
    assert loop.captures == 1 and loop.replays > 30
    assert loop.copies == 2 * (loop.captures + loop.replays)


def test_a_new_cache_and_another_stream_each_get_a_graph():
    loop = Loop()
    loop.run(10)
    loop.cache = loop.cache.copy()
    loop.run(3)
    assert loop.captures == 2
    loop.stream = 1
    loop.run(3)
    assert loop.captures == 3


@pytest.mark.parametrize("settings", [{"token_bytes": 1 << 30}, {"launches": 3}])
def test_nothing_is_copied_where_that_would_cost_more_than_launches(settings):
    loop = Loop(**settings)
    loop.run(20)
    assert loop.captures == loop.copies == 0


def test_an_input_that_is_written_is_never_copied():
    loop = Loop()
    for _ in range(20):
        loop.cache = loop.cache.copy()
        loop.run(1)
    assert loop.captures == loop.copies == 0
