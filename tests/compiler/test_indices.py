"""The index simplifier against Python's own integers."""

import itertools
import operator
import random

import pytest

from einsmith.ir.build import TRUE, apply, in_range, maximum
from einsmith.ir.expr import Axis, Sym, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.walk import substitute

AXES = [Axis("I", 7), Axis("J", 12), Axis("K", 4)]


def random_index(rng, depth):
    """A function of three values, which works on ints and on axes alike."""
    if depth == 0:
        at = rng.randrange(3)
        return lambda values: values[at]
    left, right = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    size, shift = rng.choice([2, 3, 4, 6, 8, 12]), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda v: left(v) * size + right(v),
            lambda v: left(v) - right(v) * size + shift,
            lambda v: (left(v) + shift) // size,
            lambda v: (left(v) + shift) % size,
            lambda v: left(v) // size % 3 * size + left(v) % size,
            lambda v: left(v) * right(v),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_simplified_indices_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    every = list(itertools.product(*(range(axis.extent) for axis in AXES)))
    for _ in range(40):
        index, edge = random_index(rng, 4), rng.randint(-5, 20)
        name = rng.choice(["lt", "le", "eq", "ne"])
        expr = as_expr(index(AXES))
        test, (low, high) = apply(name, expr, edge), bounds(expr)
        for point in rng.sample(every, 12):
            at = dict(zip(AXES, point, strict=True))
            assert low <= substitute(expr, at).value == index(point) <= high
            assert substitute(test, at).value == getattr(operator, name)(index(point), edge)


def test_flattened_loops_become_one_contiguous_index():
    flat = Axis("M", 5000)
    assert flat // 784 * 784 + flat // 28 % 28 * 28 + flat % 28 is flat
    assert flat // 28 % 28 * 28 + flat % 28 is flat % 784


def test_bounds_are_proved_for_symbolic_extents():
    size = Sym("n", 5)
    axis = Axis("I", maximum(size - 2, 0))
    assert in_range(axis + 2, size) is TRUE
    assert in_range(axis + 3, size) is not TRUE
