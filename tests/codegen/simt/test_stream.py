"""The stream emitter's kinds of schedule on small tensors, and its defaults for large ones."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from einsmith.backends.registry import backend_named
from einsmith.codegen.simt.layout import DimAccess, Lead, spreads_for
from einsmith.codegen.simt.stream import emitter
from tests.conftest import Target
from tests.plan.plans import compiler_for, launches
from tests.programs.case import Case
from tests.programs.trial import Trial

POOL = "y[C, P, Q] >=! x[C, P * {0} + R - 1, Q * {0} + S * {1} - 1].pad(-inf)"
POOL += " where P in {2}, Q in {3}, R in 3, S in 3"
SOFTMAX = "t[{0}] >=! x[M, N]; z[{0}] +=! exp(x[M, N] - t[{0}])"
SOFTMAX += "; y[M, N] = exp(x[M, N] - t[{0}]) / z[{0}]"
NORM = "s[M] +=! x[M, N] * x[M, N]; y[M, N] = x[M, N] * rsqrt(s[M]) * w[N]"
VARIANCE = "m[{0}] +=! x[B, C, N] / {1}; y[{0}] +=! (x[B, C, N] - m[{0}]) ** 2"
CUBES = "y[C, P, Q] +=! x[C, P * 4 + R, Q * 4 + S] where P in 3, Q in 3, R in 4, S in 4"
GROUPS = "s[M] +=! x[M, C, N] * x[M, C, N]; y[M, C, N] = x[M, C, N] * rsqrt(s[M]) / w[C]"
PROGRAMS = {
    "bias": ("y[M, N] = x[M, N] + w[N]", {"x": (13, 301), "w": (301,)}),
    "channel scale": ("y[B, C, N] = x[B, C, N] * w[C]", {"x": (3, 7, 49), "w": (7,)}),
    "grouped scale": ("y[M, N] = x[M, N] * w[M, N // 32]", {"x": (9, 224), "w": (9, 7)}),
    "slice": ("y[M, N] = x[M, N + 3] - x[M, N] where N in 256", {"x": (7, 259)}),
    "reversal": ("y[M, N] = x[M, 262 - N] where N in 263", {"x": (7, 263)}),
    "pool": (POOL.format(2, 1, 8, 16), {"x": (5, 16, 32)}),
    "odd pool": (POOL.format(1, 1, 9, 35), {"x": (3, 9, 35)}),
    "dilated pool": (POOL.format(3, 5, 5, 24), {"x": (3, 13, 77)}),
    "cube pool": (CUBES, {"x": (5, 12, 12)}),
    "group norm": (GROUPS, {"x": (3, 6, 45), "w": (6,)}),
    "row softmax": (SOFTMAX.format("M"), {"x": (21, 197)}),
    "column softmax": (SOFTMAX.format("N"), {"x": (21, 197)}),
    "norm": (NORM, {"x": (11, 531), "w": (531,)}),
    "column sum": ("y[B, N] +=! x[B, M, N]", {"x": (2, 900, 67)}),
    "column argmin": ("y[B, N] argmin=! x[B, M, N]", {"x": (2, 300, 72)}),
    "row argmax": ("y[M] argmax=! x[M, N]", {"x": (3, 9001)}),
    "total": ("y[] +=! x[M, N] * x[M, N]", {"x": (31, 1001)}),
    "batch variance": (VARIANCE.format("C", 40 * 1031), {"x": (40, 3, 1031)}),
    "column variance": (VARIANCE.format("N", 40 * 77), {"x": (40, 77, 67)}),
    "row scan": ("y[M, I] +=! x[M, K].when(K <= I, 0) where I in 1203", {"x": (5, 1203)}),
    "column scan": ("y[I, N] >=! x[K, N].when(K >= I, -inf) where I in 150", {"x": (150, 72)}),
}
TYPES = [ml_dtypes.bfloat16, np.float16, np.float32, np.int8]


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def streaming(request, on_cpu, monkeypatch):
    """A target on which the emitter takes tensors of any size."""
    name, backend = (
        "cuda" if request.param == "gpu" else on_cpu("cuda:sm_90"),
        backend_named("cuda"),
    )
    with monkeypatch.context() as patch:
        patch.setattr(emitter, "_LEAST_BYTES", 0)
        if request.param == "emulated":
            emitters = [*backend.families(None), emitter.STREAM]
            patch.setattr(backend, "families", lambda device: emitters)
        yield Target(name)


def kind_of(s):
    return s.rows, s.cols, s.depth, s.run, s.align, s.split > 1, s.repeat > 1, s.turns > 1


@pytest.mark.sampled(6)
@pytest.mark.mostly_slow(6)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_schedule_is_right(streaming, name, dtype):
    (text, shapes), values = PROGRAMS[name], np.random.default_rng(0)
    if dtype is np.int8:
        text = text.replace("-inf", "-128")
        dtype = np.float64 if any(word in text for word in ("exp", "sqrt", " / ")) else dtype
    arrays = {n: (values.standard_normal(shape) * 9).astype(dtype) for n, shape in shapes.items()}
    moves = {"put": streaming.put, "get": streaming.get}
    trial = Trial(Case(text, ["y"], arrays, {}, {}), random.Random(0), streaming.name, **moves)
    compiler = compiler_for(text, streaming.name, **arrays)
    (group,) = compiler.plan("full").groups
    kinds = {kind_of(s): s for s in compiler.ranking(group)[::-1] if s.emitter == "stream"}
    for schedule in kinds.values():
        trial._try(replace(compiler.default(), schedules=(schedule,)).to_text())
    assert trial.counts["configs"] == len(kinds) > 0


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("y[M, N] = tanh(x[M, N])", {"x": (4099, 16001)}),
        ("y[M, N] = x[M, N] + w[N]", {"x": (36001, 61441), "w": (61441,)}),
        (SOFTMAX.format("M"), {"x": (32768, 2049)}),
        (SOFTMAX.format("M"), {"x": (2048, 50257)}),
        ("y[M] +=! x[M, N]", {"x": (16384, 8191)}),
    ],
)
def test_rows_of_odd_length_move_in_vectors_by_default(text, shapes):
    (launch,) = launches(compiler_for(text, dtype="bfloat16", **shapes))
    assert "*(const uint4*)(x + " in launch.text


def test_a_vector_of_results_leaves_no_thread_without_a_row():
    terms, results = DimAccess(4096, 2, 1, 8), DimAccess(4, 2, 1, 4)
    along, across = spreads_for([(1024, [terms]), (4, [results])], 64, 16, Lead(8, 16))
    assert along.threads * across.threads == 64


@pytest.mark.parametrize("length", [3, 8])
def test_a_norm_of_many_short_rows_folds_each_once(length):
    compiler = compiler_for(NORM, dtype="float32", x=(1 << 20, length), w=(length,))
    (schedule,) = compiler.default().schedules
    assert (schedule.skeleton, schedule.emitter) == ("reduce", "stream")


def test_a_groups_odd_channels_are_stored_in_vectors():
    text = "s[M, G] +=! x[M, G * 8 + C, N] ** 2 where G in 8, C in 8"
    text += "; y[M, C, N] = x[M, C, N] * rsqrt(s[M, C // 8]) * w[C]"
    (launch,) = launches(compiler_for(text, dtype="bfloat16", x=(128, 64, 9025), w=(64,)))
    assert "*(uint4*)(y + " in launch.text
