import copy
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es
from einsmith.api import dispatch

SUB = "y[I] = a[I] - b[I]"
GATHER = "y[I] = table[ids[I]]"
SOFTMAX = (
    "m[R] >=! x[R, C]; e[R, C] = exp(x[R, C] - m[R]); s[R] +=! e[R, C]; y[R, C] = e[R, C] / s[R]"
)
THREE_PRODUCTS = (
    "p[I, J] +=! a[I, K] * a[K, J]; q[I, J] +=! p[I, K] * p[K, J]; r[I, J] +=! q[I, K] * q[K, J]"
)


def test_every_way_to_pass_arguments(random):
    op, a, b = es.op(SUB), random(9), random(9)
    for result in (op(a, b), op(a, b=b), op(b=b, a=a), op({"b": b, "a": a}), op({"a": a}, b=b)):
        assert_array_equal(result, a - b)
    assert_array_equal(es.op(SUB, inputs=["b", "a"])(a, b), b - a)


def test_only_out_is_reserved(random):
    x = random(5)
    assert_array_equal(es.op("y[I] = self[I] * seconds")(self=x, seconds=2), x * 2)
    op = es.op("y[I] = -out[I]")
    assert_array_equal(op(x), -x)
    assert_array_equal(op({"out": x}), -x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, x: op(x), "no value was given for 'b'"),
        (lambda op, x: op(x, x, x), "3 arguments"),
        (lambda op, x: op(x, x, a=x), "'a' is given twice"),
        (lambda op, x: op(x, bb=x), "did you mean 'b'"),
        (lambda op, x: op(x, x, y=x), "out="),
        (lambda op, x: op(x, [1.0] * 4), "not list"),
        (lambda op, x: op(x, None), "not NoneType"),
        (lambda op, x: op(x, x[:3]), "3"),
        (lambda op, x: op(x, x[None]), "dimension"),
        (lambda op, x: op(x, x.astype(np.complex64)), "complex64"),
        (lambda op, x: op(x, x.astype(object)), "object"),
        (lambda op, x: op(x, np.ma.array(x)), "masked"),
        (lambda op, x: op(x, es.Spec("float32", 4)), "no data"),
        (lambda op, x: op(x, x, out=np.empty(5, np.float32)), "shape"),
        (lambda op, x: op(x, x, out=np.empty(4)), "float64"),
        (lambda op, x: op(x, x, out=(x, x)), "2 array"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_op_usable(random, call, message):
    op, x = es.op(SUB), random(4)
    with pytest.raises(es.ShapeError, match=message):
        call(op, x)
    assert_array_equal(op(x, -x), x + x)
    with pytest.raises(es.ShapeError, match=message):
        call(op, x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dialect": "fortran"}, es.ProgramError, "dialect"),
        ({"precision": "fast"}, es.ProgramError, "tf32"),
        ({"precision": ["tf32"]}, es.ProgramError, "tf32"),
        ({"providers": ["atn"]}, es.ProgramError, "did you mean 'aten'"),
        ({"providers": []}, es.ProgramError, "empty"),
        ({"dynamic": {"c": [0]}}, es.ProgramError, "not an input"),
        ({"dynamic": ["a"]}, es.ProgramError, "dynamic must be"),
        ({"config": 3}, es.ProgramError, "text"),
        ({"config": "nonsense"}, es.ProgramError, "config"),
        ({"target": "tpu"}, es.TargetError, "tpu"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        es.op(SUB, **options)


def test_methods_keep_keywords_for_their_options(random):
    op, x = es.op(SUB), random(4)
    with pytest.raises(es.ProgramError, match="one mapping"):
        op.explain(a=x, b=x)
    with pytest.raises(es.ProgramError, match="did you mean 'seconds'"):
        op.tune(x, x, second=1)
    assert op.source({"a": x, "b": x}) == op.source(x, x)


def test_outputs_come_in_the_order_asked(target, random):
    op = target.op("s[R] +=! x[R, C]; y[R, C] = x[R, C] * 2", outputs=["y", "s"])
    x = random(3, 5)
    y, s = target.call(op, x)
    assert_array_equal(y, x * 2)
    assert_allclose(s, x.sum(1), atol=1e-5)
    mine = target.put(np.zeros(3, np.float32))
    for out in ((None, mine), {"s": mine}):
        y, s = op(target.put(x), out=out)
        assert s is mine
        assert_array_equal(target.get(y), x * 2)
    assert_allclose(target.get(mine), x.sum(1), atol=1e-5)


def test_a_list_of_one_output_gives_a_tuple(random):
    x = random(3)
    (y,) = es.op(SUB, outputs=["y"])(x, -x)
    assert_array_equal(y, es.op(SUB, outputs="y")(x, -x))


def test_scalars_are_passed_at_run_time(target, random, builds):
    op, x = target.op("y[I] = x[I] * alpha"), random(7)
    arrays = [] if target.name in ("opencl", "webgpu") else [np.array(4.0)]  # never a scalar there
    for alpha in (2.0, -0.5, np.float32(3), *arrays):
        assert_array_equal(target.call(op, x, alpha), x * float(alpha))
    assert len(builds) == 1


def test_a_scalar_has_the_kind_of_its_value():
    op, x = es.op("y[I] = x[I] + k"), np.arange(3, dtype=np.int32)
    assert [op(x, k).dtype for k in (1, 1.5, True, 1)] == ["int32", "float32", "int32", "int32"]
    with pytest.raises(es.ShapeError, match="int64"):
        op(x, 2**70)
    with pytest.raises(es.ShapeError, match="scalar argument"):
        op(x, x)


def test_a_scalar_may_set_an_extent():
    op = es.op("y[I] = I * 2 where I in n")
    for n in (3, 5, 3):
        assert_array_equal(op(n), np.arange(n) * 2)
    with pytest.raises(es.ShapeError, match="must be an int"):
        op(3.0)


def test_a_range_keeps_the_rest_of_out_and_zeroes_a_fresh_output(target, random):
    op, x = target.op("y[I] = x[I] where I in range(2, 6)"), random(6)
    assert_array_equal(target.call(op, x), [0, 0, *x[2:]])
    assert_array_equal(target.call(op, x, out=np.ones(6, np.float32)), [1, 1, *x[2:]])


def test_a_scatter_returns_its_target(target):
    dst, ids = target.put(np.zeros(3, np.float32)), target.put(np.array([2, 0, 2]))
    op = target.op("dst[ids[I]] +=. 1")
    assert op(dst, ids) is dst and op(dst, ids, out=dst) is dst
    assert_array_equal(target.get(dst), [2, 0, 4])


@pytest.mark.parametrize("bad", [5, -1])
def test_a_bad_index_raises_once(target, random, bad):
    op, table = target.op(GATHER), random(5)
    with pytest.raises(IndexError, match="table"):
        target.call(op, table, np.array([0, bad]))
    assert_array_equal(target.call(op, table, np.array([4, 1])), table[[4, 1]])


def test_scratch_serves_several_kernels(target, random):
    a = random(20, 20) / 5
    expected = np.linalg.matrix_power(a.astype(np.float64), 8)
    assert_allclose(target.call(THREE_PRODUCTS, a), expected, atol=1e-4)


def test_threads_share_one_op(rng):
    op = es.op(THREE_PRODUCTS)

    def work(size):
        a = (np.random.default_rng(size).standard_normal((size, size)) / 9).astype(np.float32)
        expected = np.linalg.matrix_power(a.astype(np.float64), 8)
        return max(np.abs(op(a) - expected).max() for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(work, rng.integers(20, 50, 16).tolist())) < 1e-4


def test_nothing_grows_with_calls_or_with_new_shapes(monkeypatch, builds):
    monkeypatch.setattr(dispatch, "_MOST_CALLS", 16)
    op, x = es.op(SUB), np.ones(2000, np.float32)

    def memory_after(sizes):
        for size in sizes:
            for _ in range(20):
                op(x[:size], x[:size])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(range(2, 6))
    tracemalloc.start()
    try:
        before, after = memory_after(range(300, 400)), memory_after(range(400, 800))
    finally:
        tracemalloc.stop()
    assert after - before < before  # the caches were full by then; four times the shapes came after
    assert len(builds) == 2


def test_an_op_can_be_copied_and_pickled(random):
    op, x = es.op(SUB, inputs=["b", "a"], dynamic=True), random(3)
    for twin in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert_array_equal(twin(x, -x), -2 * x)


def test_a_spec_stands_for_an_array(random, builds):
    op = es.op(SOFTMAX)
    assert op.source(es.Spec("float32", (4, 6))) == op.source(random(4, 6))
    assert op.source(es.Spec(np.float32, (4, 6), (1, 4))) == op.source(random(6, 4).T)
    assert "x=float32[4,6]" in op.explain(es.Spec("float32", (4, 6)))
    assert "triton" in es.op(SOFTMAX, target="cuda:sm_90").source(es.Spec("float16", (4, 6)))
    assert not builds


@pytest.mark.parametrize(
    "arguments", [("float33", 1), ("complex64", 1), ("int8", (-1,)), ("int8", 1.5), ("int8", 1, ())]
)
def test_a_bad_spec_is_refused(arguments):
    with pytest.raises(es.ShapeError):
        es.Spec(*arguments)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,jk,k", [(2, 3, 4), (4, 5), (5,)]),
        ("ii->", [(4, 4)]),
    ],
)
def test_einsum_agrees_with_numpy(random, subscripts, shapes):
    operands = [random(*shape) for shape in shapes]
    assert_allclose(es.einsum(subscripts, *operands), np.einsum(subscripts, *operands), atol=1e-5)


@pytest.mark.parametrize("option", ["target", "precision"])
def test_einsum_refuses_an_option_that_is_not_text(random, option):
    with pytest.raises(es.Error, match=option):
        es.einsum("ij->ji", random(2, 3), **{option: ["cpu"]})
