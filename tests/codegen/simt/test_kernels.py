"""CUDA C and HIP source, run on the CPU."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import einsmith as es
from benchmarks.accuracy import accuracy, exact_result
from benchmarks.row import make_op
from benchmarks.suite import select, workloads
from einsmith.backends.registry import device_for
from tests.codegen.simt import shim
from tests.programs.fuzz import check

random = np.random.default_rng(0)

CUDA, HIP = shim.TARGETS
NAMES = [row.name for row in workloads("small")]


def cramped(**limits):
    """A device with a warp of 128, 4 KiB of shared memory and no float64."""
    usual = device_for("cuda:sm_90")
    types = tuple(label for label in usual.types if label != "float64")
    fields = {"warp": 128, "max_threads": 256, "local_bytes": 4096, "types": types} | limits
    return replace(device_for(HIP), name="cramped", features=(), **fields)


def assert_small_form_is_right(name, dtype, target):
    (row,) = select(workloads("small", dtype), [name])
    torch.manual_seed(0)
    inputs = row.sample("cpu")
    op = make_op(row, target)
    found = accuracy(op(*inputs), exact_result(row, inputs), op._variant(*inputs).program)
    assert found.is_right, found


def launches(op, *specs):
    variant = op._variant(*specs)
    return variant.compiler.generate(variant.plan[0]).launches


@pytest.mark.sampled(5)
@pytest.mark.mostly_slow(10)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("gpu", "dtype"), [(CUDA, "bfloat16"), (HIP, "float16")])
def test_small_form_is_right(on_cpu, gpu, dtype, name):
    assert_small_form_is_right(name, dtype, on_cpu(gpu))


@pytest.mark.parametrize("name", ["swiglu", "attention_causal", "layer_norm", "cumsum"])
def test_small_form_is_right_on_a_cramped_device(on_cpu, name):
    assert_small_form_is_right(name, "float32", on_cpu(HIP, cramped()))


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_agrees_with_the_reference(on_cpu, seed):
    check(6000 + seed, on_cpu(shim.TARGETS[seed % 2]))


@pytest.mark.mostly_slow(2, first=1)
@pytest.mark.parametrize("name", ["mm_square", "attention", "softmax", "column_sum", "cumsum"])
def test_no_candidate_exceeds_a_cramped_device(on_cpu, name):
    (row,), device = select(workloads("gpu"), [name]), cramped()
    specs = (es.Spec(*spec) for spec in row.inputs.values())
    compiler = make_op(row, on_cpu(HIP, device))._variant(*specs).compiler
    default = compiler.default()
    for move in compiler.ranked(default)[::4] + compiler.neighbours(default):
        for source in compiler.generate(compiler.apply(default, move)).launches:
            declared = re.findall(r"shared, aligned.*\[(\d+)\];", source.text)
            assert 4 * sum(map(int, declared)) == source.static_shared <= device.local_bytes
            assert source.warps * device.warp <= device.max_threads


def test_a_type_that_the_device_lacks_is_refused_by_name(on_cpu):
    op = es.op("y[I] = x[I].cast(`float64`) + 1", target=on_cpu(HIP, cramped()))
    with pytest.raises(es.TargetError, match="float64"):
        op(np.ones(3, np.float32))


@pytest.mark.parametrize("length", [4096, 4099])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
def test_aligned_rows_move_in_vectors_up_to_a_ragged_end(on_cpu, dtype, length):
    text = f"y[I] = x[I + 16].pad(const(1, `{dtype}`)) where I in {length}"
    x = random.integers(-2, 100, length - 5).astype(dtype)
    op = es.op(text, target=on_cpu(CUDA, replace(device_for(CUDA), units=1)))
    np.testing.assert_array_equal(op(x), np.concatenate([x[16:], np.ones(21, dtype)]))
    assert re.search(r"\*\(const \w+[24]\*\)\(x \+", launches(op, x)[0].text)


def test_the_last_blocks_reach_past_two_to_the_31_elements(on_cpu):
    size = 2**31 + 2**20 + 3
    x, y = np.zeros(size, np.int8), np.zeros(size, np.int8)  # untouched pages cost nothing
    x[-50_000:] = random.integers(-9, 9, 50_000)
    (source,) = launches(es.op("y[I] = x[I] * 3", target=on_cpu(CUDA)), x)
    kernel = shim.Kernel(shim.Builder().build(source, device_for(CUDA)), source.warps * 32)
    first = source.blocks - 50_000 * source.blocks // size - 2
    kernel.run_blocks(first, source.blocks, [np.int64(each.ctypes.data) for each in (x, y)])
    np.testing.assert_array_equal(y[-50_000:], x[-50_000:] * 3)


@pytest.mark.parametrize("gpu", shim.TARGETS)
def test_names_that_the_language_uses_are_free(on_cpu, gpu):
    text = "float4[i] +=! int[i, thread] * fmaf[thread] * es_barrier + M_PI[i]"
    shapes = (40, 300), (300,), (40,)
    a, b, c = (random.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    got = es.op(text, target=on_cpu(gpu))(int=a, fmaf=b, M_PI=c, es_barrier=2)
    np.testing.assert_array_equal(got, a @ b * 2 + 300 * c)


def test_cuda_source_opens_with_the_kernel_and_plain_pointers():
    op = es.op("y[M] >=! x[M, N]", target="cuda:sm_90", providers="simt")
    (source,) = launches(op, es.Spec("bfloat16", (1024, 512)))
    before, _ = source.text.split(") {\n", 1)
    pointers = "const unsigned short* __restrict__ x, unsigned short* __restrict__ y"
    assert before.splitlines()[-1].startswith('extern "C" __global__')
    assert before.endswith(pointers)


def test_every_thread_sees_the_same_zero_as_a_maximum(on_cpu):
    x = random.choice(np.float32([0.0, -0.0]), (40, 256))
    y = es.op("top[M] >=! x[M, N]; y[M, N] = copysign(x[M, N] + 1, top[M])", target=on_cpu(HIP))(x)
    assert np.array_equal(abs(y.sum(1)), np.full(40, 256))


def test_a_pasted_tile_that_no_thread_can_hold_is_refused():
    kernel = {"skeleton": "map", "cols": [0], "n": 1 << 19, "warps": 1, "emitter": "simt"}
    config = json.dumps({"version": 1, "fusion": "full", "kernels": [kernel]})
    op = es.op("y[I] = -x[I]", target="cuda:sm_90", config=config)
    with pytest.raises(es.TargetError, match="make the tile smaller"):
        op.source(es.Spec("float32", (1 << 20,)))
