"""Products over groups whose ends come from data."""

import re
from dataclasses import replace
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from einsmith.api.plan_function import PlanCallable
from einsmith.backends.cuda.nvrtc import NvrtcBuilder
from einsmith.backends.registry import device_for
from einsmith.codegen.gpu.product_space import GpuProductSpace
from einsmith.graph.builder import GraphBuilder
from einsmith.graph.compile import GraphCompiler, compile_graph
from einsmith.ir.dtypes import DTYPES, INT32
from einsmith.kernel_cache.context import BuildContext
from einsmith.providers.selection import read_config
from einsmith.reference.evaluator import evaluate
from einsmith.tune.buffers import BufferLayout
from einsmith.tune.data import DRAWS, store_for
from tests.conftest import Target

FORMS = ("rows", "columns", "depth")
"""What the offsets cut."""


def shapes_of(form, length, groups, width, depth):
    return {
        "rows": ((length, depth), (groups, depth, width)),
        "columns": ((groups, width, depth), (depth, length)),
        "depth": ((depth, length), (length, width)),
    }[form]


def exact(form, x, y, offsets):
    x, y, cuts = x.astype(float), y.astype(float), [*pairwise([0, *offsets])]
    if form == "columns":
        return exact("rows", y.T, x.transpose(0, 2, 1), offsets).T
    if form == "depth":
        return np.stack([x[:, start:stop] @ y[start:stop] for start, stop in cuts])
    parts = [x[start:stop] @ matrix for (start, stop), matrix in zip(cuts, y, strict=True)]
    return np.concatenate([*parts, np.zeros((len(x) - offsets[-1], y.shape[2]))])


def graph_of(form, sizes, dtype, transposed=False):
    """If `transposed`, it takes the transpose of the first operand, or of a batch of matrices."""
    builder, dtype = GraphBuilder(), DTYPES[np.dtype(dtype).name]
    operands = []
    for at, shape in enumerate(shapes_of(form, *sizes)):
        order = [*range(len(shape))]
        if transposed and at == (form == "rows"):
            order[-2:] = order[:-3:-1]
        operands.append(builder.input(dtype, [shape[dim] for dim in order]).permuted(order))
    return builder.finish(builder.call("_grouped_mm", *operands, builder.input(INT32, sizes[1:2])))


def product_on(target, form, sizes, dtype, transposed=False):
    context = BuildContext.on(target.name, providers=(target.providers or "generated",))
    plan = compile_graph(graph_of(form, sizes, dtype, transposed), context)
    call = PlanCallable(plan, target.name)

    def product(*arrays):
        arrays = [*arrays[:2], np.array(arrays[2], np.int32)]
        if transposed:
            at = int(form == "rows")
            arrays[at] = np.ascontiguousarray(arrays[at].swapaxes(-1, -2))
        result = target.get(call(*map(target.put, arrays)))
        return result[0] if isinstance(result, tuple) else result

    return product


def hard_offsets(rng, length, groups):
    """Random, one huge group at each end, ends on a tile's edge, rows left over, and no rows."""
    yield [*np.sort(rng.integers(0, length + 1, groups - 1)), length]
    yield [length] * groups
    yield [0] * (groups - 1) + [length]
    yield [min(16 * (at + 1), length) for at in range(groups)]
    yield [*np.sort(rng.integers(0, length // 2 + 1, groups))]
    yield [0] * groups


def check(target, form, sizes, dtype, tolerance, transposed=False):
    rng, product = np.random.default_rng(0), product_on(target, form, sizes, dtype, transposed)
    x, y = (rng.standard_normal(shape).astype(dtype) for shape in shapes_of(form, *sizes))
    # No group may see its neighbour's elements, even times zero.
    middle = sizes[0] // 2
    (x if form == "rows" else y)[(1, middle) if form == "columns" else (middle, 1)] = np.nan
    for offsets in hard_offsets(rng, *sizes[:2]):
        wanted = exact(form, x, y, offsets)
        scale = np.sqrt(np.mean(np.nan_to_num(wanted) ** 2))
        got = product(x, y, offsets).astype(float)
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", FORMS)
def test_empty_huge_and_uneven_groups(target, form):
    check(target, form, (148, 11, 20, 24), np.float32, 1e-5)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sizes", [(1, 3, 8, 24), (3, 16, 8, 24), (40, 1, 8, 5), (300, 3, 8, 2)])
def test_few_rows_or_groups(target, sizes):
    check(target, "rows", sizes, np.float16, 2e-3, transposed=True)


@pytest.mark.slow
@pytest.mark.sampled(6)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("opencl", "webgpu")]
)
def test_on_the_portable_targets(name, form):
    check(Target(name), form, (148, 11, 20, 24), np.float32, 1e-5)


@pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [(5000, 12, 520, 328), (200, 40, 1024, 512), (600, 3, 8192, 2048)]
)
@pytest.mark.parametrize("form", FORMS)
def test_on_the_matrix_unit(target, form, sizes, transposed):
    check(target, form, sizes, ml_dtypes.bfloat16, 2**-7, transposed)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", ["rows", "columns"])
def test_tiles_in_bands_that_cross_the_ranges(monkeypatch, form):
    monkeypatch.setattr(
        GpuProductSpace, "_in_bands", lambda _, s: replace(s, n=16, m=16, swizzle=2)
    )
    check(Target("cuda:interpreter"), form, (72, 3, 40, 16), np.float16, 2e-3)


def test_a_length_from_data_ends_the_loop_of_a_written_product(target):
    text = "y[B, M, N] +=! (a[B, M, K] * b[B, K, N]).when(K < lengths[B], 0)"
    rng, lengths = np.random.default_rng(0), np.array([-5, 0, 1, 64, 70, 2**31 - 1], np.int32)
    a, b = (rng.standard_normal(shape).astype(np.float32) for shape in ((6, 20, 90), (6, 90, 24)))
    wanted = [
        a[at, :, : max(n, 0)].astype(float) @ b[at, : max(n, 0)] for at, n in enumerate(lengths)
    ]
    b[:5, 70:] = np.nan
    assert_allclose(target.call(text, a=a, b=b, lengths=lengths), wanted, atol=1e-4)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_bad_offsets_are_reported(target, form):
    sizes = 148, 11, 20, 24
    product = product_on(target, form, sizes, np.float32)
    x, y = (np.ones(shape, np.float32) for shape in shapes_of(form, *sizes))
    for offsets in ([-1] + [148] * 10, [100, 50] + [148] * 9, [0] * 10 + [2**31 - 1]):
        with pytest.raises(RuntimeError, match="offsets of a grouped product"):
            product(x, y, offsets)


def kernel_of(graph, target):
    compiler = GraphCompiler(BuildContext.on(target), {})
    compiler.add(graph)
    (kernel,) = compiler.kernels
    return kernel


def test_the_reference_evaluates_the_program_as_it_is_written():
    rng, sizes = np.random.default_rng(0), (148, 11, 20, 24)
    program = kernel_of(graph_of("rows", sizes, np.float32), "cpu").program
    x, y = (rng.standard_normal(shape).astype(np.float32) for shape in shapes_of("rows", *sizes))
    for offsets in hard_offsets(rng, *sizes[:2]):
        given = zip(program.inputs, (x, y, np.array(offsets, np.int32)), strict=True)
        results = evaluate(program, {tensor.name: array for tensor, array in given})
        assert_allclose(results[program.outputs[0].name], exact("rows", x, y, offsets), atol=1e-5)


@pytest.mark.parametrize("form", ["rows", "depth"])
def test_the_tuner_makes_up_offsets_that_rise_to_the_end(form):
    program = kernel_of(graph_of(form, (148, 11, 20, 24), np.float32), "cpu").program
    tensor = program.inputs[2]
    offsets = BufferLayout.of(tensor).view(store_for(tensor, program, None, DRAWS[0]))
    assert offsets[0] > 0 and (np.diff(offsets) > 0).all() and offsets[-1] == 148


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_hopper_moves_every_tile_by_tma_with_no_copy_before(form):
    graph = graph_of(form, (32768, 64, 1536, 2048), ml_dtypes.bfloat16, transposed=True)
    summary = kernel_of(graph, "cuda:sm_90").summary()
    config = read_config(summary.config)
    assert not any(each.staged for each in config.schedules)
    source = summary._details.providers.generate(config).launches[-1]
    assert "wgmma" in source.text and "es_store" in source.text
    _, log = NvrtcBuilder().compile(source, device_for("cuda:sm_90"))
    assert "serialized" not in log and re.search(r"\b0 bytes spill stores", log)
