"""The index simplifier against Python's own integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from einsmith.ir.build import TRUE, apply, const, in_range, maximum
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Axis, Sym, as_expr
from einsmith.ir.linear import bounds
from einsmith.ir.walk import substitute
from tests.language.typed import result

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


@pytest.mark.parametrize("label", ["int8", "uint8", "int64", "uint64"])
def test_constants_fold_as_numpy_computes(label):
    dtype = DTYPES[label]
    numbers = [const(n, dtype) for n in (0, 1, 2, 3, 7, 8, 63, 64, -1, -2, *dtype.limits)]
    for a, b in itertools.product(numbers, repeat=2):
        x, y = (np.array([each.value], label) for each in (a, b))
        assert apply("shl", a, b).value == (x << y).item()
        assert apply("shr", a, b).value == (x >> y).item()
        assert apply("not", a).value == (~x).item()
        if b.value >= 0:
            assert apply("pow", a, b).value == (x**y).item()
        else:
            assert apply("pow", a, b).value == {1: 1, -1: (-1) ** (b.value % 2)}.get(a.value, 0)


@pytest.mark.parametrize("expression", ["(max(x, 0) - 1) // 3", "(max(x, 0) - 1) % 7"])
def test_simplifying_adds_no_overflow(expression):
    values = [-(2**63), 0, 5, 2**63 - 2, 2**63 - 1]
    got = result(f"y[I] = {expression.replace('x,', 'x[I],')}", x=np.array(values))
    assert got.tolist() == [eval(expression, {"x": x}) for x in values]
