"""A framework other than PyTorch can take over the calls that it traces."""

from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.api import frameworks
from einsmith.api.recipe import read_recipe


@dataclass
class Deferred:
    """An array of a framework that computes only when it is asked to."""

    __module__ = "lazy.arrays"
    compute: object


class Subclass(Deferred):
    pass


def intercepts(values):
    return True


def call(recipe, parameters, values):
    def compute():
        saved = read_recipe(recipe)
        arrays = (each.compute() if isinstance(each, Deferred) else each for each in values)
        return es.op(saved.text)(dict(zip(parameters.arguments, arrays, strict=True)))

    return Deferred(compute)


def test_a_call_goes_to_the_framework_of_its_arguments(monkeypatch):
    monkeypatch.setitem(frameworks.ADAPTERS, "lazy", __name__)
    op, x = es.op("y[I] = a[I] - b[I] * scale"), np.arange(5.0)
    assert_array_equal(op(a=x, b=x, scale=3.0), -2 * x)  # a prepared call must not catch the next
    traced = op(a=x, b=op(a=Subclass(lambda: x), b=x, scale=3.0), scale=0.5)
    assert isinstance(traced, Deferred)
    assert_array_equal(traced.compute(), 2 * x)
