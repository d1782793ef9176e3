"""Kernels for ranges from data, on every target: right, repeatable, and safe on bad ends."""

import json
import pickle

import numpy as np
import pytest

import einsmith as es
from tests.programs.ranges import RangeWriter
from tests.programs.test_random import on
from tests.ranges.cases import CASES, CSR, CSR_MATRIX, GROUPED, ROW, SOFTMAX, filled, folded, pairs

rng = np.random.default_rng(0)


def randn(*shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.every_target
@pytest.mark.sampled(8)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("name", CASES)
def test_each_form(target, name):
    case = CASES[name]
    got = target.call(case.text, **case.narrowed())
    np.testing.assert_allclose(got, case.expected, rtol=2e-5, atol=2e-5)


@pytest.mark.slow
@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(6))
def test_random_programs(target, seed):
    on(target, seed, writer=RangeWriter)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(100, 132))
def test_more_random_programs_on_a_gpu(target, seed):
    on(target, seed, writer=RangeWriter, schedules=2)


def in_pieces(target, text, arguments):
    """The op, with its long rows cut whatever the device would choose."""
    placed = {name: target.put(array) for name, array in arguments.items()}
    config = json.loads(target.op(text)._variant(placed).compiler.default().to_text())
    config["kernels"][-1]["split"] = 7
    return target.op(text, config=json.dumps(config))


@pytest.mark.slow
@pytest.mark.every_target
@pytest.mark.sampled(3)
@pytest.mark.parametrize(("rows", "width"), [(40, 0), (2500, 0), (40, 3)])
def test_long_rows_in_any_order_keep_their_digits(target, rows, width):
    """More units than pieces, rows of every class of length, and data far from 0."""
    count = rng.integers(0, 9, rows)
    count[[3, 4, 17, 20, -1]] = 150_000, 300, 2100, 70_001, 33_000
    start = rng.integers(0, 150_001 - count)
    x = 1000 + randn(150_000, *[width] * bool(width))
    kept = ", N" * bool(width)
    text = f"y[I{kept}] +=! x[J{kept}] where J in range(a[I], a[I] + n[I])"
    arguments = {"x": x, "a": start, "n": count}
    op = in_pieces(target, text, arguments)
    got = target.call(op, **arguments)
    running = np.concatenate([x[:1] * 0, x.cumsum(0, np.float64)])
    np.testing.assert_allclose(got, running[start + count] - running[start], rtol=5e-7)
    assert (got == target.call(op, **arguments)).all()


def test_what_lies_in_no_range_is_not_read(target):
    p, v, col = np.array([2, 5, 5, 9]), randn(12), np.arange(12) % 4
    v[[0, 1, 9]], col[[0, 10, 11]] = np.nan, [-7, 4, 2**40]
    expected = folded(np.sum, v * np.arange(4)[col.clip(0, 3)], pairs(p))
    got = target.call(CSR, v=v, x=np.arange(4, dtype=np.float32), col=col, p=p)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_nan_stays_in_its_own_sequence(target):
    case = CASES["packed"]
    given, expected = case.narrowed(), case.expected.copy()
    given["v"][3, 0], given["v"][85, 1], given["v"][141:], given["k"][141:] = (
        np.nan,
        np.inf,
        np.nan,
        np.nan,
    )
    expected[:9, 0], expected[80:141, 1] = np.nan, np.inf
    np.testing.assert_allclose(target.call(case.text, **given), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.slow
def test_an_infinity_takes_the_sign_of_its_rows_weights():
    op = es.op("""
        s[I, J] +=! q[I, D] * k[J, D]
        o[I, D] +=! g[I] * exp(s[I, J]) * v[J, D] where J in range(a[I], a[I] + n[I])
    """)
    q, k, v = randn(3, 32, 16) / 4
    v[3, 0], g, a = np.inf, randn(32), np.arange(32) // 16 * 16
    got = op(q=q, k=k, v=v, g=g, a=a, n=np.full(32, 9))
    assert (got[:16, 0] == np.inf * g[:16]).all() and np.isfinite(got).sum() == got.size - 16


_ENDS = [[0, 4, 13], [-1, 4, 8], [0, 2**62, 8], [-(2**63), 2**63 - 1, 8]]


@pytest.mark.mostly_slow(3)
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (f"y[I] +=! x[J] where {ROW}", {"x": (12,)}),
        ("y[I] +=! x[p[I] + J] where J in range(p[I + 1] - p[I])", {"x": (12,)}),
        (f"y[J] +=. x[I] where {ROW}", {"y": (12,), "x": (2,)}),
        (SOFTMAX, {"x": (12,)}),
        (GROUPED, {"x": (12, 16), "w": (2, 16, 16)}),
    ],
)
def test_a_range_that_leaves_its_tensor_is_an_index_error(target, text, shapes):
    op, given = target.op(text), {name: randn(*shape) for name, shape in shapes.items()}
    for ends in _ENDS[: 3 if "p[I] + J" in text else None]:
        with pytest.raises(IndexError, match="out of"):
            target.call(op, **given, p=np.array(ends))
    assert np.isfinite(target.call(op, **given, p=np.array([0, 4, 12]))).all()


def test_a_members_bad_index_is_an_index_error():
    with pytest.raises(IndexError, match="dimension 0 of 'x', whose size is 4"):
        es.op(CSR_MATRIX)(v=randn(9), x=randn(4, 3), col=np.arange(9), p=np.array([0, 2, 9]))


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(
    ("ends", "given", "words"),
    [
        ("p[I], p[I + 1]", {"p": [0, 6, 3, 9]}, "must not fall"),
        ("a[I], b[I]", {"a": [5, 0, 8], "b": [8, 6, 8]}, "overlap"),
    ],
)
def test_an_element_has_one_value(ends, given, words):
    op = es.op(f"y[J] = x[J] * g[I] where J in range({ends})")
    with pytest.raises(IndexError, match=words):
        op(x=randn(9), g=randn(3), **{name: np.array(own) for name, own in given.items()})


@pytest.mark.slow
def test_rows_in_no_range_are_zero_in_out_too():
    case = CASES["grouped"]
    out = np.full(case.expected.shape, np.nan, np.float32)
    es.op(case.text)(case.narrowed(), out=out)
    np.testing.assert_allclose(out, case.expected, atol=2e-5)


@pytest.mark.slow
def test_one_kernel_serves_every_size_and_survives_pickling():
    op = pickle.loads(pickle.dumps(es.op(CSR, dynamic=True)))
    for rows in (50, 333, 7):
        p = np.r_[0, rng.integers(0, 90, rows).cumsum()] * 16 + 3
        v, x, col = randn(p[-1]), randn(31), rng.integers(0, 31, p[-1])
        expected = folded(np.sum, v.astype(np.float64) * x[col], pairs(p))
        np.testing.assert_allclose(op(v, x, col, p), expected, atol=1e-4)


@pytest.mark.slow
def test_a_recurrence_may_step_by_a_sparse_matrix(target):
    case = CASES["csr"]
    v, p = case.arguments["v"], case.arguments["p"]
    col, state, expected = case.arguments["col"] % 7, randn(7), []
    text = f"y[T, I] +=! v[J] * y[T - 1, col[J]].pad(x[col[J]]) where T in 4, {ROW}"
    got = target.call(text, v=v.astype(np.float32), col=col, x=state, p=p)
    for _ in range(4):
        expected.append(state := folded(np.sum, v * state[col], pairs(p)))
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_real", [False, True])
def test_tuning(is_real):
    """From shapes alone, the tuner makes offsets of its own."""
    p = np.r_[0, rng.integers(0, 20, 3000).cumsum()]
    given = {"x": randn(p[-1]), "g": randn(3000), "p": p}
    op = es.op(f"y[J] = x[J] * g[I] where {ROW}")
    report = op.tune(
        given if is_real else {n: es.Spec(a.dtype.name, a.shape) for n, a in given.items()},
        trials=2,
    )
    assert report.config
    expected = filled(
        p[-1],
        (
            (slice(a, b), given["x"][a:b] * g)
            for (a, b), g in zip(pairs(p), given["g"], strict=True)
        ),
    )
    np.testing.assert_allclose(op(given), expected, rtol=1e-6)
