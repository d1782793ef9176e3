"""Top-k and sorting under each method, on each target, against Python's stable sort."""

import math

import ml_dtypes
import numpy as np
import pytest

from einsmith.api.plan_function import PlanCallable
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.compile import compile_graph
from einsmith.ir.dtypes import DTYPES
from einsmith.kernel_cache.context import BuildContext
from einsmith.ops import selection
from einsmith.ops.ranking import Costs, Method, Work
from einsmith.ops.selection import Level, Selection, plan_selection
from tests.ops.test_registry import run

random = np.random.default_rng(0)

COUNT, EXTRACT = Method(), Method(extracts=True)
PLANS = {
    "counted": (90, 7, [(1, COUNT)]),
    "extracted": (333, 3, [(16, EXTRACT), (1, EXTRACT)]),
    "blocks": (1001, 11, [(32, COUNT), (4, COUNT), (1, COUNT)]),
    "merged": (77, 77, [(1, Method(run=8, ways=(4, 4)))]),
    "merged_blocks": (
        300,
        13,
        [(4, Method(run=8, ways=(2, 8))), (1, Method(run=32, ways=(2,)))],
    ),
}


def hard_rows(dtype, length):
    """Ties, a constant, both orders, winners in one block, and the type's ends."""
    is_float = DTYPES[np.dtype(dtype).name].is_float
    info = ml_dtypes.finfo(dtype) if is_float else np.iinfo(dtype)
    ends = [info.min, info.max, 0, 1]
    if is_float:
        ends += [math.nan, -math.nan, math.inf, -math.inf, -0.0, info.smallest_subnormal]
    ends = np.array(ends, dtype)
    spread = random.normal(size=length) if is_float else random.integers(-(2**62), 2**62, length)
    spread = spread.astype(dtype)
    rows = [spread, np.sort(spread), np.sort(spread)[::-1], np.roll(np.sort(spread), length // 2)]
    rows += [random.choice(spread[:5], length), random.choice(ends, length)]
    rows += [np.where(random.random(length) < 0.02, random.choice(ends, length), spread)]
    return np.stack([*rows, *(np.full(length, each) for each in ends[[0, 1, 4 * is_float]])])


def stable_order(row, descending):
    values = row.tolist() if row.dtype.kind in "iu" else row.astype(float).tolist()
    keys = [(each != each, each if each == each else 0) for each in values]
    return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)


def check_plan(monkeypatch, target, name, dtype, descending):
    length, k, levels = PLANS[name]
    plan = Selection(tuple(Level(*each) for each in levels), Work())
    monkeypatch.setattr(selection, "plan_selection", lambda *_: plan)
    x, builder = hard_rows(dtype, length), GraphBuilder()
    results = builder.call("topk", builder.input(DTYPES[x.dtype.name], x.shape), k, -1, descending)
    launches = compile_graph(builder.finish(*results), BuildContext.on(target))
    values, indices = PlanCallable(launches, target)(x)
    expected = np.array([stable_order(row, descending)[:k] for row in x])
    np.testing.assert_array_equal(indices, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, 1).tobytes()


@pytest.mark.every_target
@pytest.mark.sampled(7)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", PLANS)
def test_each_method_gives_the_stable_order(monkeypatch, target, name):
    check_plan(monkeypatch, target.name, name, np.float32, descending="e" in name)


@pytest.mark.sampled(7)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [
        np.float64,
        np.float16,
        ml_dtypes.bfloat16,
        np.int64,
        np.uint64,
        np.uint32,
        np.int16,
        np.uint8,
    ],
)
def test_each_type_keeps_its_order(monkeypatch, dtype, descending):
    check_plan(monkeypatch, "cpu", "merged_blocks", dtype, descending)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_dimension_is_sorted(dim):
    x = random.normal(size=(5, 3, 4))
    np.testing.assert_array_equal(run("sort", x, dim), np.sort(x, dim))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("count", [1, 8, 50])
def test_top_k_reads_little_of_a_long_row_again(device, rows, count):
    levels = plan_selection(Costs.of(device, rows), 128256, count, may_extract=True).levels
    assert levels[-1].width == 1
    assert sum(count * level.width for level in levels[:-1]) < 128256 / 2
