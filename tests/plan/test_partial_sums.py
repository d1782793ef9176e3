"""Reductions across blocks that ride on another kernel, against float64."""

from dataclasses import replace

import numpy as np
import pytest

import einsmith as es
from einsmith.compiler.config import Config
from tests.plan.plans import compiler_for, launches, normal

LAYER_NORM = """
u[R, C] = (x[R, C] - mean[R]) * scale[R]
a[R] +=! g[R, C] * w[C] / C.val()
b[R] +=! g[R, C] * w[C] * u[R, C] / C.val()
dx[R, C] = (g[R, C] * w[C] - a[R] - u[R, C] * b[R]) * scale[R]
dw[C] +=! g[R, C] * u[R, C]
db[C] +=! g[R, C]
"""
MASKED = "y[B, R, C] = g[B, R, C].when(x[B, R, C] > 0, 0); s[C] +=! y[B, R, C]"
MOMENTS = "mean[C] +=! y[R, C] / R.val(); var[C] +=! (y[R, C] - mean[C]) ** 2 / R.val()"
LINEAR = f"p[R, C] +=! x[R, K] * w[C, K]; y[R, C] = p[R, C] + b[C]; {MOMENTS}"
GPU_PLANS = pytest.mark.parametrize(
    "target",
    [
        "cuda:interpreter",
        pytest.param("opencl", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda/native")),
    ],
    indirect=True,
)


def run(target, text, outputs, arrays, **fields):
    """Under the best schedule that keeps the sums in the kernel, with `fields` replaced."""
    placed = {name: target.put(array) for name, array in arrays.items()}
    compiler = target.op(text, outputs=outputs)._variant(placed).compiler
    (group,) = compiler.plan("full").groups
    assert group.partials
    schedule = replace(next(s for s in compiler.ranking(group) if not s.apart), **fields)
    config = Config("full", (schedule,)).to_text()
    return target.get(target.op(text, outputs=outputs, config=config)(**placed))


def assert_close(results, *exact):
    for got, wanted in zip(results, exact, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    "fields", [{"m": 4, "turns": 7}, {"k": 16, "turns": 1}, {"apart": True, "turns": 1}]
)
def test_a_layer_norms_gradients_take_one_pass(target, fields):
    arrays = normal(0, x=(301, 24), g=(301, 24), w=24, mean=301, scale=301)
    x, g, w, mean, scale = (each.astype(float) for each in arrays.values())
    u = (x - mean[:, None]) * scale[:, None]
    a, b = (each.mean(1, keepdims=True) for each in (g * w, g * w * u))
    results = run(target, LAYER_NORM, ["dx", "dw", "db"], arrays, **fields)
    assert_close(results, (g * w - a - u * b) * scale[:, None], (g * u).sum(0), g.sum(0))


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    "fields",
    [
        {"rows": (0, 1), "cols": (2,), "m": 8, "n": 8, "turns": 5, "repeat": 2},
        {"rows": (1,), "cols": (2,), "m": 64, "n": 16, "turns": 1},
        {"rows": (2,), "cols": (0, 1), "m": 4, "n": 64, "turns": 1},
        {"rows": (0,), "cols": (1, 2), "m": 4, "n": 256, "turns": 1},
        {"rows": (0, 1), "cols": (2,), "m": 512, "n": 16, "turns": 1},
    ],
    ids=["turns", "batch on the grid", "transposed", "a dim half summed", "one part"],
)
def test_any_tiling_gives_the_sums(target, fields):
    arrays = normal(1, x=(3, 101, 12), g=(3, 101, 12))
    y = np.where(arrays["x"] > 0, arrays["g"].astype(float), 0)
    assert_close(run(target, MASKED, ["y", "s"], arrays, **fields), y, y.sum((0, 1)))


def _hard_columns(rows):
    """Offset, constant, huge, drifting, and with a first element far from the rest."""
    noise = normal(2, x=(rows, 8))["x"]
    scales = np.float32([1, 1, 0.01, 0, 0, 1e15, 1, 1])
    y = noise * scales + np.float32([0, 1e4, -3e4, 254.3, 3e18, 1e18, 0, 100])
    y[:, 6] += np.arange(rows)
    y[0, 7] = -1e3
    return y


def _assert_moments(mean, variance, y):
    y = y.astype(float)
    np.testing.assert_allclose(mean, y.mean(0), rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(variance, (y - y[0]).var(0), rtol=1e-5, atol=1e-20)


@GPU_PLANS
def test_a_long_columns_variance_takes_one_pass(target):
    y = _hard_columns(2500)
    _assert_moments(*run(target, MOMENTS, ["mean", "var"], {"y": y}, m=64, turns=6), y)


@GPU_PLANS
def test_an_infinity_reaches_the_mean(target):
    y = normal(3, y=(2500, 4))["y"]
    y[0, 0], y[2000, 1], y[9, 2] = np.inf, -np.inf, np.nan
    mean, variance = run(target, MOMENTS, ["mean", "var"], {"y": y}, m=256, turns=3)
    np.testing.assert_allclose(mean, y.astype(float).mean(0), atol=1e-6)
    assert np.isnan(variance).tolist() == [True, True, True, False]


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("fields", [{}, {"split": 2}, {"apart": True}])
@GPU_PLANS
def test_a_products_epilogue_takes_its_statistics(target, fields):
    arrays = normal(4, x=(2100, 32), w=(24, 32), b=24)
    arrays["b"] *= 1e4
    y, mean, variance = run(target, LINEAR, ["y", "mean", "var"], arrays, **fields)
    assert_close([y], arrays["x"].astype(float) @ arrays["w"].T + arrays["b"])
    _assert_moments(mean, variance, y)


@pytest.mark.slow
def test_run_time_sizes(target):
    op = target.op(MASKED, outputs=["y", "s"], dynamic=True)
    for shape in [(3, 200, 24), (2, 9, 5), (5, 301, 40), (3, 0, 24)]:
        arrays = normal(5, x=shape, g=shape)
        y = np.where(arrays["x"] > 0, arrays["g"].astype(float), 0)
        np.testing.assert_allclose(target.call(op, **arrays)[1], y.sum((0, 1)), atol=1e-4)


def test_large_ones_take_two_launches_by_default():
    wide, row = (32768, 2048), ("float32", (32768,))
    shapes = {"x": wide, "g": wide, "w": (2048,), "mean": row, "scale": row}
    norm = compiler_for(LAYER_NORM, dtype="bfloat16", outputs=["dx", "dw", "db"], **shapes)
    shapes = {"x": (50176, 64), "w": (256, 64), "b": (256,)}
    linear = compiler_for(LINEAR, dtype="bfloat16", outputs=["y", "mean", "var"], **shapes)
    assert len(launches(norm)) == len(launches(linear)) == 2
    assert "wgmma" in launches(linear)[0].text
    assert "partial sums: over (R), by each block" in norm.explain(norm.default())


@pytest.mark.parametrize(
    ("guest", "exact"),
    [
        ("s[C] +=! y[R + 1, C] where R in 999", lambda x, y: y[1:]),
        ("s[C] +=! y[R, C] * y[R, 15 - C]", lambda x, y: y * y[:, ::-1]),
        ("y[R // 2, C] +=. x[R, C]; s[C] +=! y[R, C]", lambda x, y: y + x),
        ("t[C] +=! y[R, C]; s[C] +=! abs(y[R, C] - t[C])", lambda x, y: abs(y - y.sum(0))),
    ],
    ids=["some rows", "another element", "after a scatter", "after another sum"],
)
def test_a_sum_that_needs_more_than_its_block_has_is_right(guest, exact):
    x = normal(6, x=(1000, 16))["x"]
    _, got = es.op(f"y[R, C] = exp(x[R, C]); {guest}", outputs=["y", "s"])(x)
    assert_close([got], exact(x.astype(float), np.exp(x.astype(float))).sum(0))


@pytest.mark.parametrize(
    ("text", "fields", "cause"),
    [
        (MASKED, {"turns": 65}, "so many tiles"),
        (MASKED, {"rows": (2,), "cols": (1,), "turns": 2}, "so many tiles"),
        (MASKED, {"turns": 0}, "positive"),
        (
            "y[B, R, C] = g[B, R, C]; s[B, R, C] = x[B, R, C] + y[B, R, C]",
            {"apart": True},
            "no partial sums",
        ),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(text, fields, cause):
    compiler = compiler_for(text, outputs=["y", "s"], x=(4, 999, 16), g=(4, 999, 16))
    schedule = replace(compiler.default().schedules[0], **fields)
    with pytest.raises(es.ProgramError, match=cause):
        compiler.generate(Config("full", (schedule,)))
