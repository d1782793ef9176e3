"""Views of a buffer with a run-time size, against NumPy's reshapes of real arrays."""

import itertools

import numpy as np
import pytest

from einsmith.graph.reshapes import runs_behind

sympy = pytest.importorskip("sympy")

S = sympy.Symbol("s", integer=True, positive=True)
BUFFER = [(2, 12 * S), (3, 4 * S), (S, 4), (4, 1)]


def _at(size, length):
    return int(sympy.sympify(size).subs(S, length))


@pytest.mark.parametrize(
    ("view", "offset"),
    [
        ([(6, 4 * S), (S, 4), (4, 1)], 0),
        ([(S, 4), (2, 2), (1, 7), (5, 0), (3, 8 * S), (2, 1)], 0),
        ([(4, 4 * S), (S, 4), (2, 1)], 8 * S + 2),
        ([(S, 4), (2, 1), (3, 1)], 20 * S),
    ],
)
def test_a_view_of_the_fixed_dimensions_reads_the_right_elements(view, offset):
    runs = runs_behind(view, offset, BUFFER)
    for length in (2, 5):
        memory = np.arange(24 * length).reshape(2, 3, length, 4)
        for point in itertools.product(*(range(_at(size, length)) for size, _ in view)):
            index = [0] * 4
            for run in runs:
                place = run.start + sum(point[dim] * step for dim, step in run.steps.items())
                for dim in run.dims:
                    place, index[dim] = divmod(place, memory.shape[dim])
                assert place == 0
            steps = (at * _at(step, length) for at, (_, step) in zip(point, view, strict=True))
            assert memory[*index] == _at(offset, length) + sum(steps)


@pytest.mark.parametrize(
    ("view", "offset"),
    [
        ([(6 * S, 4), (4, 1)], 0),
        ([(6, 4 * S), (S - 1, 4), (4, 1)], 4),
        ([(6, 4 * S), (4, 1)], 4 * S - 4),
        ([(5, 4 * S), (S, 4), (4, 1)], 2),
        ([(5, 4 * S), (S, 4), (S, 4)], 0),
    ],
)
def test_a_view_that_crosses_the_varying_dimension_is_not_followed(view, offset):
    assert runs_behind(view, offset, BUFFER) is None
