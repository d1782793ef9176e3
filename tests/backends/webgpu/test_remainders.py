"""Vulkan leaves `%` undefined for negative integers, and NVIDIA's driver reads them as unsigned."""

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
