"""Division, which Vulkan leaves undefined for negative integers and inexact for floats."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es

TEXT = "q[I] = a[I] // b[I]; r[I] = a[I] % b[I]"


def operands(dtype):
    a, b = np.meshgrid([-769, -768, -5, -1, 0, 7, 1000, np.iinfo(dtype).min], [-768, -3, 3, 768])
    return {"a": a.ravel().astype(dtype), "b": b.ravel().astype(dtype)}


@pytest.mark.needs("webgpu")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_negative_operands_divide_as_in_python(dtype):
    given = operands(dtype)
    found = es.op(TEXT, outputs=["q", "r"], target="webgpu")(**given)
    assert_array_equal(found, np.divmod(given["a"], given["b"]))


@pytest.mark.parametrize("target", ["webgpu:generic", "hlsl"])
def test_no_shader_takes_the_remainder_of_signed_integers(target):
    assert "%" not in es.op(TEXT, outputs=["q", "r"], target=target).source(operands("int32"))


@pytest.mark.needs("webgpu")
def test_a_gpus_corrected_quotient_keeps_wholes_zeros_and_infinities():
    b, whole = (each.ravel() for each in np.meshgrid(np.arange(1, 64), np.arange(-32, 32)))
    edges = np.meshgrid(*[[0.0, -0.0, 1, -2, 2.0**100, 2.0**-20, np.inf, -np.inf, np.nan]] * 2)
    a, b = (np.float32([*x, *edge.flat]) for x, edge in zip((b * whole, b), edges, strict=True))
    op = es.op("y[I] = a[I] / b[I]", target="webgpu:standard")
    assert "es_quotient" in op.source(a, b)
    with np.errstate(all="ignore"):
        found, wanted = op(a, b), a / b
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))
