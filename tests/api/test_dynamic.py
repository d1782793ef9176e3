import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einsmith as es

MM = "c[M, N] +=! a[M, K] * b[K, N]"
DOUBLE = "y[I, J] = x[I, J] * 2"


def symbols(op, *shapes, dtype="float16", **options):
    specs = [each if isinstance(each, es.Spec) else es.Spec(dtype, each) for each in shapes]
    return {s.name: s.multiple for s in op._variant(*specs, **options).signature.symbols}


def test_an_outer_dimension_serves_every_size_with_one_build(target, random, builds):
    op, b = target.op(MM, dynamic={"a": [0]}), random(32, 48)
    for rows in (64, 37, 130, 1, 0):
        a = random(rows, 32)
        assert_allclose(target.call(op, a, b), a @ b, atol=1e-4)
    assert len(builds) == 1


@pytest.mark.parametrize("first", [0, 1])
def test_the_first_size_may_be_trivial(target, random, builds, first):
    op = target.op("s[I] +=! x[I, J]", dynamic={"x": [0]})
    for rows in (first, 50):
        x = random(rows, 8)
        assert_allclose(target.call(op, x), x.sum(1), atol=1e-5)
    assert len(builds) == 1


def test_everything_can_be_dynamic(target, random, builds):
    op = target.op(MM, dynamic=True)
    for m, k, n in [(17, 9, 21), (40, 64, 32), (1, 1, 1), (3, 0, 2), (5, 70, 1)]:
        a, b = random(m, k), random(k, n)
        assert_allclose(target.call(op, a, b), a @ b, atol=1e-4)
    assert len(builds) == 1


def test_a_softmax_takes_rows_of_any_length(target, random, builds):
    text = "m[R] >=! x[R, C]; e[R, C] = exp(x[R, C] - m[R]); s[R] +=! e[R, C]"
    op = target.op(f"{text}; y[R, C] = e[R, C] / s[R]", dynamic=True)
    for shape in [(5, 33), (2, 700), (9, 1)]:
        powers = np.exp(x := random(*shape))
        assert_allclose(target.call(op, x), powers / powers.sum(1, keepdims=True), rtol=1e-5)
    assert len(builds) <= 2


def test_tied_dimensions_share_a_symbol_though_one_was_named():
    assert symbols(es.op(MM, dynamic={"b": [0]}), (4, 5), (5, 6)) == {"a.shape[1]": 1}
    assert symbols(es.op(MM, dynamic={"b": [-1]}), (5, 5), (5, 5)) == {"b.shape[1]": 1}


def test_out_follows_the_inputs(target, random, builds):
    op, w = target.op("y[P] +=! x[P + R] * w[R]", dynamic={"x": [0]}), random(3)
    for size in (21, 50, 3):
        x, out = random(size), random(size - 2)
        assert_allclose(target.call(op, x, w, out=out), np.correlate(x, w), atol=1e-5)
    assert len(builds) == 1
    with pytest.raises(es.ShapeError, match="shape"):
        target.call(op, random(21), w, out=random(20))


def test_a_dynamic_op_still_refuses_what_does_not_fit(random):
    op = es.op(MM, dynamic=True)
    op(random(3, 4), random(4, 5))
    with pytest.raises(es.ShapeError, match="K"):
        op(random(3, 4), random(6, 5))
    op = es.op("y[I] = x[I] + x[7]", dynamic=True)
    op(random(9))
    with pytest.raises(es.ShapeError, match="x"):
        op(random(5))
    with pytest.raises(es.ShapeError, match="dimension 2"):
        es.op(DOUBLE, dynamic={"x": [2]})(random(2, 2))


def test_leading_strides_are_arguments(target, random, builds):
    op = target.op(DOUBLE, dynamic={"x": [0]})
    for rows, pitch in [(5, 16), (9, 24), (7, 8), (1, 40)]:
        x = random(rows, pitch)[:, :8]
        assert_array_equal(target.call(op, x), x * 2)
    assert len(builds) == 1


def test_the_stride_of_out_is_an_argument(target, random, builds):
    op = target.op("y[I] = x[I] * 2", dynamic=True)
    for size, step in [(61, 2), (2500, 3)]:
        x = random(size)
        assert_array_equal(target.call(op, x, out=random(size * step)[::step]), x * 2)
    assert len(builds) == 1


def test_a_transposed_layout_stays_dense(random, builds):
    op = es.op(DOUBLE, dynamic=True)
    for shape in [(3, 5), (9, 4), (1, 7)]:
        x = random(*shape).T
        assert_array_equal(op(x), x * 2)
    assert len(builds) == 1 and len(builds[0].symbols) == 2


def test_a_gpu_relies_on_whole_vectors_only_along_rows():
    op = es.op(MM, target="cuda:sm_90", dynamic=True)
    expected = {"a.shape[0]": 1, "a.shape[1]": 8, "b.shape[1]": 8}
    assert symbols(op, (64, 32), (32, 48)) == expected
    assert symbols(op, (64, 32), (32, 47)) == expected | {"b.shape[1]": 1}
    op = es.op("y[M] +=! a[M, K] * scale[M]", target="cuda:sm_90", dynamic={"a": [0]})
    padded = es.Spec("float16", (64, 32), (40, 1))
    assert symbols(op, padded, (64,)) == {"a.shape[0]": 1, "a.strides[0]": 8}


def test_a_ragged_row_costs_one_more_build_on_a_gpu(target, random, builds):
    op = target.op(DOUBLE, dynamic=True)
    for shape in [(4, 32), (5, 64), (4, 33), (6, 7), (3, 16)]:
        x = random(*shape)
        assert_array_equal(target.call(op, x), x * 2)
    assert len(builds) == (1 if target.name == "cpu" else 2)


def test_a_second_size_turns_its_dimension_dynamic(target, random, builds):
    op, b = target.op(MM), random(16, 24)
    for rows in (8, 20, 33, 1, 8):
        a = random(rows, 16)
        assert_allclose(target.call(op, a, b), a @ b, atol=1e-4)
    assert [list(artifact.hints) for artifact in builds] == [[], ["a.shape[0]"]]
    assert not op._variant(target.put(a), target.put(b)).signature.symbols


def test_a_second_stride_turns_dynamic_too(random, builds):
    op = es.op(DOUBLE)
    for pitch in (9, 10, 11, 12):
        x = random(4, pitch)[:, :5]
        assert_array_equal(op(x), x * 2)
    assert len(builds) == 2


def test_sizes_stay_fixed_on_request(random, builds):
    op = es.op(DOUBLE, dynamic=False)
    for rows in (2, 3):
        op(random(rows, 4))
    assert [artifact.symbols for artifact in builds] == [[], []]


def test_a_schedule_for_tiny_sizes_is_not_kept_for_huge_ones(builds):
    op = es.op("y[I] = x[I] + 1")
    for size in (2, 3, 1000, 2**21, 2**22):
        assert op(np.zeros(size, np.int8)).sum() == size
    assert [list(artifact.hints.values()) for artifact in builds] == [[], [3], [2**21]]


def scrambled(rng, shape, writable=False):
    """Random values in a random order in memory, perhaps padded, stepped, reversed or repeated."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    pads = rng.choice([0, 0, 0, 1, 4], len(shape))
    room = [abs(steps[dim]) * shape[dim] + pads[dim] for dim in order]
    whole = rng.standard_normal(room).astype(np.float32).transpose(np.argsort(order))
    view = whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]
    return view if writable or rng.random() < 0.9 else np.broadcast_to(view[:1], shape)


@pytest.mark.parametrize("target_name", ["cpu", "cuda:sm_90"])
def test_every_layout_has_a_dynamic_signature_that_admits_it(rng, target_name):
    op = es.op("y[I, J, K] = a[I, J, K] + b[K, J]", target=target_name, dynamic=True)
    for _ in range(100):
        shape = rng.choice([0, 1, 1, 2, 3, 4, 8], 3).tolist()
        a, b, out = (scrambled(rng, each, True) for each in (shape, shape[:0:-1], shape))
        signature = op._variant(a, b, out=out).signature
        assert all(not isinstance(size, int) for t in signature.tensors for size in t.shape)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_stream_of_random_layouts_gives_right_values(target, rng, dynamic):
    op = target.op("y[I, J] = x[I, J] + x[I, 0]", dynamic=dynamic)
    for _ in range(8):
        x = scrambled(rng, rng.integers(1, 7, 2).tolist())
        assert_array_equal(target.call(op, x), x + x[:, :1])
