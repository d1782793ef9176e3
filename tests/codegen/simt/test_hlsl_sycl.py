"""The targets that give only source. scripts/check_sycl.py builds and runs SYCL's."""

import numpy as np
import pytest
import torch

import einsmith as es
from benchmarks.accuracy import accuracy, exact_result
from benchmarks.row import make_op
from benchmarks.suite import select, workloads
from tests.codegen.simt.spirv import running_hlsl, spirv

NAMES = [row.name for row in workloads("small")]


def small(name):
    (row,) = select(workloads("small", "float16"), [name])
    torch.manual_seed(0)
    return row, make_op(row, "hlsl"), row.sample("cpu")


@pytest.mark.slow
@pytest.mark.needs("glslangValidator")
def test_every_small_form_compiles_as_hlsl():
    for name in NAMES:
        _, op, inputs = small(name)
        assert all(map(spirv, op._variant(*inputs).plan[1].launches))


@pytest.mark.slow
@pytest.mark.sampled(5)
@pytest.mark.needs("glslangValidator", "webgpu")
@pytest.mark.parametrize("name", NAMES)
def test_a_small_form_is_right_as_spirv(name):
    row, op, inputs = small(name)
    with running_hlsl():
        found = accuracy(op(*inputs), exact_result(row, inputs), op._variant(*inputs).program)
    assert found.is_right, found


@pytest.mark.needs("glslangValidator", "webgpu")
def test_a_scan_ranges_and_ranks_as_spirv():
    text = """
        h[D, T] = a[T] * h[D, T - 1].pad(0) + x[D, T]
        s[I, D] +=! h[D, J] where I in 2, J in range(p[I], p[I + 1])
        y[I, R] top=! s[I, D] where R in 3
    """
    rng = np.random.default_rng(0)
    a, x = rng.random(300, np.float32), rng.standard_normal((40, 300), np.float32)
    h = x.astype(np.float64)
    for t in range(1, 300):
        h[:, t] += a[t] * h[:, t - 1]
    sums = np.stack([h[:, :20].sum(1), h[:, 20:].sum(1)])
    with running_hlsl():
        found = es.op(text, target="hlsl")(a=a, x=x, p=np.int32([0, 20, 300]))
    np.testing.assert_allclose(found, -np.sort(-sums)[:, :3], rtol=1e-5)


@pytest.mark.needs("glslangValidator", "webgpu")
def test_scatters_of_every_width_as_spirv():
    ids = np.array([2, 0, 2, 2])
    with running_hlsl():
        for dtype in ("int8", "int32", "int64", "float32"):
            terms = np.array([-5, 3, 70, -1], dtype)
            for operator, merge in (("+", np.add), (">", np.maximum)):
                merge.at(wanted := np.full(3, -2, dtype), ids, terms)
                op = es.op(f"y[ids[I]] {operator}=. x[I]", target="hlsl")
                assert op(np.full(3, -2, dtype), ids, terms).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("target", "suffix", "word"), [("hlsl", "hlsl", "numthreads"), ("sycl", "cpp", "parallel_for")]
)
def test_they_give_source_and_exports_and_name_the_target_that_runs(target, suffix, word, tmp_path):
    op, x = es.op("y[I] +=! x[I, K]", target=target), np.ones((4, 300), np.float32)
    assert word in str(op.source(x))
    (kernel,) = op.export(tmp_path, x).glob(f"kernels/*.{suffix}")
    assert word in kernel.read_text()
    with pytest.raises(es.TargetError, match="runs on the same GPUs"):
        op(x)
