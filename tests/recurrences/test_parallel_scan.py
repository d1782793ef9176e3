"""A parallel scan gives what the loop gives, on hard data too."""

from dataclasses import replace

import numpy as np
import pytest

import einsmith as es
from einsmith.ir.build import const
from einsmith.plan.recurrent import linear
from tests.programs.case import Case
from tests.recurrences.test_on_chip import case_of, check

random = np.random.default_rng(0)

GATED = "h[R, T] = (0 if cut[R, T] else a[R, T] * h[R, T - 1].pad(h0[R])) + x[R, T]"
LENGTH = 150
CHUNK_SIZE = linear._chunk_size


@pytest.fixture(autouse=True)
def _short_chunks(monkeypatch):
    monkeypatch.setattr(linear, "_chunk_size", lambda group, _: 16 * (group.length > 16))


@pytest.fixture
def no_repairs(monkeypatch):
    """The plain loop, if it ran, would store only sevens."""
    checked = linear._Scan.checked

    def spoiled(scan):
        *groups, loop = checked(scan)
        writes = (replace(each, value=const(7, each.tensor.dtype)) for each in loop.writes)
        return [*groups, replace(loop, writes=tuple(writes))]

    monkeypatch.setattr(linear._Scan, "checked", spoiled)


def ordinary(rows):
    return {
        "cut": np.zeros((rows, LENGTH), bool),
        "a": random.uniform(-1, 1, (rows, LENGTH)).astype(np.float32),
        "h0": random.standard_normal(rows, np.float32),
        "x": random.standard_normal((rows, LENGTH), np.float32),
    }


def assert_like_the_loop(target, cut, a, h0, x):
    op, wanted = target.op(GATED), [h0]
    with np.errstate(all="ignore"):
        for t in range(LENGTH):
            wanted.append(np.where(cut[:, t], 0, a[:, t] * wanted[-1]) + x[:, t])
    given = {"cut": cut, "a": a, "h0": h0, "x": x}
    assert "parallel scan: 10 chunks" in str(
        op.explain({n: target.put(v) for n, v in given.items()})
    )
    np.testing.assert_allclose(target.call(op, **given), np.stack(wanted[1:], 1), 1e-5, 1e-5)


@pytest.mark.usefixtures("no_repairs")
def test_resets_zero_gates_and_infinities_need_no_repair(target):
    data = cut, a, h0, x = [*ordinary(7).values()]
    x[1, 20], cut[1, 70] = np.nan, True
    x[2, 20], cut[2, 70] = np.inf, True
    x[3, 20], a[3, 70] = -np.inf, 0
    x[4, 20], a[4] = np.inf, -1e-9  # the composed gate underflows
    a[5, ::9] = 0
    h0[6], x[6, :100], a[6, :100] = 0, 0, 1e30  # the composed gate overflows
    assert_like_the_loop(target, *data)


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("kind", ["tiny state", "fixed point", "passing overflow"])
@pytest.mark.sampled(2)
def test_where_composing_fails_the_loop_runs(target, kind):
    data = _, a, h0, x = [*ordinary(2).values()]
    h0[1], a[1], x[1] = 1, 1, 0
    if kind == "tiny state":
        a[1, 0], a[1, 33:36] = 1e-30, 1e20
    elif kind == "fixed point":
        a[1], x[1] = 1025, -1024
    else:
        a[1, 0], a[1, 34], a[1, 36] = 1e30, 1e20, 1e-20
    assert_like_the_loop(target, *data)


@pytest.mark.every_target
@pytest.mark.sampled(3)
@pytest.mark.usefixtures("no_repairs")
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_reverse_filter_of_the_second_order(target, dtype):
    half = " / 2" * (dtype == "float32")
    op = target.op(f"y[T] = x[T] + y[T + 1].pad(1) - y[T + 2].pad(2){half}")
    x, wanted = random.integers(-9, 9, 700).astype(dtype), [2, 1]
    for at, value in enumerate(x[::-1]):
        wanted.append(value + wanted[-1] - (wanted[-2] if at > 1 else 2) / (2 if half else 1))
    np.testing.assert_allclose(target.call(op, x), wanted[:1:-1], 1e-5, 1e-4)


@pytest.mark.mostly_slow(3)
@pytest.mark.sampled(2)
@pytest.mark.usefixtures("no_repairs")
@pytest.mark.parametrize(
    "text",
    [
        "y[T, I] = max(y[T - 1, I].pad(w[0, I]) + x[T, I], 0)",
        "y[T, I] = x[T, I] if x[T, 0] > 2 else min(x[T, I], y[T + 1, I].pad(9) - w[I, 1] / 9)",
        "y[T, I] +=! w[I, J] / 4 * y[T - 1, J].pad(1) + x[T, I]",
    ],
    ids=["maxima", "minima", "matrix"],
)
def test_other_linear_steps(target, text):
    w, x = (random.standard_normal((rows, 3), np.float32) for rows in (3, 70))
    assert "parallel scan" in str(target.op(text).explain({"w": target.put(w), "x": target.put(x)}))
    check(target, Case(text, ["y"], {"w": w, "x": x}, {}, {}))


@pytest.mark.slow
@pytest.mark.sampled(2)
def test_followers_and_replays_run_in_chunks(target):
    check(target, case_of("mamba", is_backward=True, b=1, t=53, k=2, v=2))


def test_only_a_narrow_linear_state_is_scanned(monkeypatch):
    monkeypatch.setattr(linear, "_chunk_size", CHUNK_SIZE)

    def is_scanned(value, width):
        op = es.op(f"h[D, T] = {value}", target="opencl")
        return "parallel scan" in str(op.explain(es.Spec("float32", (width, 10**5))))

    assert is_scanned("h[D, T - 1].pad(0) / 2 + x[D, T]", 2)
    assert not is_scanned("h[D, T - 1].pad(0) / 2 + x[D, T]", 4096)
    assert not is_scanned("tanh(h[D, T - 1].pad(0)) + x[D, T]", 2)
