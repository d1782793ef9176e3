"""Weights are packed once, and kernels read them where they then lie."""

import random

import ml_dtypes
import numpy as np
import pytest

import einsmith as es
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.compile import GraphCompiler
from einsmith.graph.launches import plan_launches, tensor_of
from einsmith.graph.packing import mark_constants, pack_constants
from einsmith.ir.dtypes import DTYPES
from einsmith.kernel_cache.context import BuildContext
from einsmith.runtime.launch_plan import BufferKind
from tests.model.sources import Written, model_of, normal
from tests.programs.constants import ConstantTrial, ConstantWriter
from tests.programs.generator import random_case


def linear(weights, shape, **options):
    def build(b, x):
        return b.call("mm", x, b.constant(weights).permuted([1, 0]))

    return model_of(Written(build, [("x", weights.dtype.name, shape)]), **options)


def packed_plan(weights, rows, target):
    """Of a layer for each of `weights`, all on one input."""
    b = GraphBuilder()
    x = b.input(DTYPES[weights[0].dtype.name], (rows, weights[0].shape[1]))
    constants = {id(w): b.constant(w) for w in weights}
    for w in weights:
        x = b.call("mm", x, constants[id(w)].permuted([1, 0]))
    graph = b.finish(x)
    mark_constants(graph)
    compiler = GraphCompiler(BuildContext.on(target), {})
    uses = compiler.add(graph)
    compiler.build()
    inputs, outputs = (
        {each: tensor_of(name, each, int) for each in buffers}
        for name, buffers in (("x", graph.inputs), ("y", graph.outputs))
    )
    plan = plan_launches(inputs, outputs, uses, int, graph.constants)[0]
    return pack_constants(plan, compiler.kernels)


@pytest.mark.parametrize(("rows", "depth", "cols"), [(50, 1100, 200), (3, 37, 17)])
def test_a_product_of_odd_sizes(rows, depth, cols):
    w, x = normal(cols, depth), normal(rows, depth)
    w[-1, -1] = np.inf
    model = linear(w, x.shape)
    assert "packed once" in model.explain(x)
    np.testing.assert_allclose(model(x), x.astype(np.float64) @ w.T, atol=2e-4)


def test_rows_that_are_counted_at_run_time():
    w = normal(96, 70)
    model = linear(w, ("rows", 70))
    for rows in (40, 7, 301):
        x = normal(rows, 70)
        np.testing.assert_allclose(model(x), x.astype(np.float64) @ w.T, atol=2e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64])
def test_other_types(dtype):
    w, x = (normal(*shape).round().astype(dtype) for shape in [(70, 45), (33, 45)])
    expected = x.astype(np.float64) @ w.astype(np.float64).T
    assert (linear(w, x.shape)(x) == expected).all()


def test_the_plan_holds_each_packed_weight_once_and_no_pre_pass():
    first, second = normal(512, 512), normal(512, 512)
    plan = packed_plan([first, second, first], 16, "cpu")
    plan.validate()
    assert [len(launch.artifact.kernels) for launch in plan.launches] == [1, 1, 1]
    held = [
        np.frombuffer(plan.buffers[n].data, np.float32) for n in plan.numbers(BufferKind.CONSTANT)
    ]
    assert len(held) == 2
    for packed, weights in zip(held, (first, second), strict=True):
        assert (np.sort(packed[packed != 0]) == np.sort(weights, None)).all()


@pytest.mark.slow
def test_a_gpu_that_is_absent_gets_its_weights_in_parts():
    w = normal(1024, 1024)
    plan = packed_plan([w], 1024, "cuda:sm_90")
    plan.validate()
    assert len(plan.launches[0].artifact.kernels) == 1
    parts = (plan.buffers[number] for number in plan.numbers(BufferKind.CONSTANT))
    held = [np.frombuffer(p.data, p.tensor.dtype.numpy) for p in parts if "packed" in p.tensor.name]
    total = sum(each.astype(np.float64) for each in held) * 2.0**-23
    assert (np.sort(total[total != 0]) == np.sort(w, None)).all()


@pytest.mark.slow
def test_tuning_keeps_the_weights_packed():
    w, x = normal(64, 80), normal(40, 80)
    model = linear(w, x.shape)
    model.tune(x, seconds=3)
    np.testing.assert_allclose(model(x), x.astype(np.float64) @ w.T, atol=2e-5)


@pytest.mark.parametrize(
    "fields",
    [
        '"staged": ["", "panels"]',
        '"panel": [16, 1]',
        '"staged": ["panels"], "panel": [16, 1]',
        '"staged": ["", "panels"], "panel": [24, 1]',
        '"winograd": 4',
    ],
)
def test_a_config_that_cannot_pack_is_refused(fields):
    tile = '"skeleton": "contract", "rows": [0], "cols": [1], "depth": [0], "m": 6, "n": 32, "k": 8'
    config = f'{{"version": 1, "fusion": "full", "kernels": [{{{tile}, {fields}}}]}}'
    with pytest.raises(es.ProgramError, match=r"`panel`|`winograd`"):
        es.op("y[M, N] +=! a[M, K] * b[K, N]", config=config)(normal(12, 8), normal(8, 32))


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("seed", range(3))
def test_random_layers_agree_with_the_reference(seed):
    ConstantTrial(random_case(seed, writer=ConstantWriter), random.Random(seed), "cpu").check(1)
