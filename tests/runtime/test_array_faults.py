"""The faults that users of other compilers report, on every target that runs."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import einsmith as es
from tests.api.test_arrays import READABLE, WRITABLE
from tests.codegen.simt import shim

random = np.random.default_rng(0)

ROWS, WIDTH = 2**16 + 3, 2**15 + 16
"""The last rows start beyond 2^31 elements, though each index fits in 17 bits."""
ON_THE_HOST = np.zeros, np.asarray, np.asarray


def whole_numbers(*shape, dtype=np.float32):
    return random.integers(-9, 9, shape).astype(dtype)


@pytest.fixture
def roomy(target):
    """Makes arrays of gigabytes. On the host, only the pages that are touched take memory."""
    if not target.is_gpu:
        return ON_THE_HOST
    torch = pytest.importorskip("torch")

    def zeros(shape, dtype):
        return torch.zeros(shape, dtype=getattr(torch, np.dtype(dtype).name), device="cuda")

    return zeros, lambda array: torch.as_tensor(array).cuda(), lambda array: array.cpu().numpy()


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_int32_index_whose_product_with_a_stride_overflows(target, roomy, dynamic):
    zeros, put, get = roomy
    rows = np.array([ROWS - 1, 0, 2**16 - 1, ROWS - 2], np.int32)
    values = whole_numbers(4, 8, dtype=np.int8)
    table, ids = zeros((ROWS, WIDTH), np.int8)[:, :8], put(rows)
    target.op("t[ids[I], J] =. v[I, J]", dynamic=dynamic)(t=table, ids=ids, v=put(values))
    assert_array_equal([get(table[int(row)]) for row in rows], values)
    assert_array_equal(
        get(target.op("y[I, J] = t[ids[I], J]", dynamic=dynamic)(table, ids)), values
    )
    product = target.op("y[I, N] +=! t[ids[I], K] * w[N, K]", dynamic=dynamic)(
        table, ids, put(values)
    )
    assert_array_equal(get(product), values.astype(np.int32) @ values.T)


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_skeleton_reaches_elements_beyond_2_to_the_31(target, roomy, dynamic):
    zeros, put, get = roomy
    values, w = whole_numbers(3, 16, dtype=np.float16), whole_numbers(16, 5, dtype=np.float16)
    x = zeros((3, 2**30 + 64), np.float16)[:, :16]
    out = zeros((3, 2**30 + 64), np.float16)[:, :16]
    x[...] = put(values)
    for text, result in [
        ("y[I, J] = x[I, J] + 1", values + 1),
        ("top[I] >=! x[I, J]; y[I, J] = x[I, J] - top[I]", values - values.max(1, keepdims=True)),
        ("y[I, J] +=! x[I, K].when(K <= J, 0) where J in x.shape[1]", values.cumsum(1)),
    ]:
        assert_array_equal(get(target.op(text, dynamic=dynamic)(x, out=out)), result, text)
    product = target.op("y[I, N] +=! x[I, K] * w[K, N]", dynamic=dynamic)(x, put(w), out=out[:, :5])
    assert_array_equal(get(product), values @ w)


def test_per_thread_cuda_kernels_reach_as_far():
    with shim.shimmed("cuda:sm_90") as name:
        target = SimpleNamespace(op=partial(es.op, target=name))
        test_an_int32_index_whose_product_with_a_stride_overflows(target, ON_THE_HOST, False)
        test_each_skeleton_reaches_elements_beyond_2_to_the_31(target, ON_THE_HOST, True)


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_one_axis_of_more_than_2_to_the_31_elements(roomy):
    zeros, _, get = roomy
    x = zeros((2**31 + 77,), np.int8)
    x[5], x[2**31 + 70] = 3, 9
    assert get(es.op("y[] argmax=! x[I]")(x)) == 2**31 + 70


@pytest.mark.every_target
@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("y[B, M, N] +=! a[B, M, K] * b[B, K, N]", np.matmul),
        ("y[B, M] >=! a[B, M, K] - b[B, M, K]", lambda a, b: (a - b).max(2)),
    ],
    ids=["product", "rows"],
)
def test_a_batch_beyond_the_limit_of_a_grid_s_second_dimension(target, text, reference):
    a, b = whole_numbers(65_536, 2, 2), whole_numbers(65_536, 2, 2)
    assert_array_equal(target.call(text, a, b), reference(a, b))


@pytest.mark.every_target
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_a_whole_quotient_is_exact_before_it_is_truncated(target, dtype):
    """148 * (1 / 37) is just under 4."""
    b, whole = (each.ravel() for each in np.meshgrid(np.arange(1, 64), np.arange(-32, 32)))
    a, b = (b * whole).astype(dtype), b.astype(dtype)
    text = "y[I] = (a[I] / b[I]).cast(int32); z[I] = (a[I] / 37).cast(int32)"
    text += "; w[I] = (a[I] / d).cast(int32)"
    y, z, w = target.call(target.op(text, outputs=["y", "z", "w"]), a, b, 37)
    assert_array_equal(y, whole)
    for found in (z, w):
        assert_array_equal(found[b == 37], whole[b == 37])


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("y[I, J] = x[J, I]", lambda x: x.T),
        ("y[I, J] +=! x[I, K] * x[K, J]", lambda x: x @ x),
        ("y[I, J] = x[39 - I, 39 - J] where I in 40, J in 40", lambda x: x[::-1, ::-1]),
    ],
    ids=["transposed", "product", "reversed"],
)
def test_an_op_may_write_over_its_input(target, text, reference):
    op = target.op(text)
    for _ in range(2):
        values = whole_numbers(40, 40)
        x = target.put(values.copy())
        op(x, out=x)
        assert_array_equal(target.get(x), reference(values))


@pytest.mark.parametrize("layout", READABLE)
def test_a_product_and_a_reduction_take_any_layout(layout):
    op = es.op("p[I, J] +=! x[I, K] * x[J, K]; y[I] >=! p[I, J]", outputs=["p", "y"])
    x = READABLE[layout](whole_numbers(6, 8))
    out = WRITABLE.get(layout, np.copy)(whole_numbers(6, 6))[: len(x), : len(x)]
    p, y = op(x, out=(out, None))
    assert p is out
    assert_array_equal(p, x @ x.T)
    assert_array_equal(y, (x @ x.T).max(1, initial=-np.inf))


def test_indices_and_scatter_targets_may_be_byte_swapped_or_unaligned():
    op, ids = es.op("dst[ids[I]] +=. src[I]"), random.integers(0, 9, 30)
    src = as_strided(np.float32([2]), (30,), (0,), writeable=False)
    for layout in (lambda x: x.astype(x.dtype.newbyteorder()), WRITABLE["unaligned"]):
        dst = layout(np.ones(9, np.float32))
        assert op(dst, layout(ids), src) is dst
        assert_array_equal(dst, 1 + 2 * np.bincount(ids, minlength=9))
