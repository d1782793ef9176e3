import numpy as np
import pytest
import torch
import torch.nn.functional as F

import einsmith as es
import einsmith.torch
from benchmarks.suite import workloads

DIFFERENTIABLE = [
    workload
    for workload in workloads("small", dtype="float64")
    if workload.name not in ("scaled_mm_f8", "mm_int8") and not workload.name.startswith("mm_")
] + [workload for workload in workloads("small", dtype="float64") if workload.name == "mm_ragged"]
MATMUL = "c[M, N] +=! a[M, K] * b[K, N]"


def leaf(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def assert_same_gradients(op, peer, *args, **tolerance):
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    ours, theirs = op(*args), peer(*args)
    seed = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs, **tolerance)
    torch.testing.assert_close(
        torch.autograd.grad(ours, leaves, seed),
        torch.autograd.grad(theirs, leaves, seed),
        **tolerance,
    )


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(8)
@pytest.mark.parametrize("workload", DIFFERENTIABLE, ids=lambda workload: workload.name)
def test_gradcheck_of_the_suite(workload):
    args = [arg.requires_grad_(arg.is_floating_point()) for arg in workload.sample("cpu")]
    op = es.op(workload.program, inputs=list(workload.inputs))
    assert torch.autograd.gradcheck(op, args, fast_mode=True, check_undefined_grad=False)
    assert_same_gradients(op, workload.peer, *args)


def test_second_derivatives():
    op = es.op("h[M, N] +=! a[M, K] * b[K, N]; y[M] +=! tanh(h[M, N]) * alpha")
    args = leaf(3, 4), leaf(4, 2)
    assert torch.autograd.gradcheck(lambda a, b: op(a, b, 1.5), args)
    assert torch.autograd.gradgradcheck(lambda a, b: op(a, b, 1.5), args, fast_mode=True)


def test_only_the_gradients_needed_are_computed():
    a, b = leaf(3, 4), torch.randn(4, 5, dtype=torch.float64)
    backward = einsmith.torch.backward(es.op(MATMUL), a, b)
    assert backward.inputs == ("a",)
    assert backward.op.text == "d_a[M, K] +=! d_c[M, N] * b[K, N]"
    torch.testing.assert_close(backward.op(backward.arguments)[0], torch.ones(3, 5).double() @ b.T)


def test_a_tuned_backward_pass_serves_autograd(monkeypatch):
    op, a, b = es.op(MATMUL), leaf(24, 40, dtype=torch.float32), torch.randn(40, 32)
    backward = einsmith.torch.backward(op, a, b)
    report = backward.op.tune(backward.arguments, trials=2, in_process=True, progress=False)
    again = einsmith.torch.backward(es.op(MATMUL), a, b)
    assert again.op._variant(again.arguments).record.config == report.config
    assert_same_gradients(op, torch.mm, a, b)


def test_unused_and_integer_outputs():
    op = es.op(
        "at[M] argmax=! x[M, N]; y[M] +=! x[M, N] ** 2; z[M] +=! log(x[M, N]) * w[N]",
        outputs=["at", "y", "z"],
    )
    x, w = leaf(3, 4), leaf(4)
    at, y, _ = op(x, w)
    assert not at.requires_grad
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    assert w.grad is None or not w.grad.any()


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_gradients_keep_their_type(dtype):
    op = es.op("p[M, N] +=! x[M, K] * w[N, K]; y[M] >=! p[M, N].cast('float32') + b[N]")
    x, w, b = leaf(9, 16, dtype=dtype), leaf(5, 16, dtype=dtype), leaf(5, dtype=torch.float32)

    def peer(x, w, b):
        return (x.float() @ w.float().T + b).amax(1)

    assert_same_gradients(op, peer, x, w, b, atol=0.06, rtol=0.02)


def test_a_scatter_updates_in_place_and_passes_gradients():
    op = es.op("dst[ids[I], J] +=. src[I, J] * 2")
    base, src, ids = leaf(4, 3), leaf(6, 3), torch.tensor([0, 3, 3, 1, 0, 3])

    def ours(base, src):
        dst = base * 1
        assert op(dst, ids, src) is dst
        return dst

    assert_same_gradients(ours, lambda base, src: base.index_add(0, ids, src * 2), base, src)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        op(base, ids, src)


def test_einsum_records_gradients():
    args = leaf(2, 3, 4), leaf(1, 4, 5), leaf(5, 5)
    spec = "bij,bjk,kk->bi"
    assert_same_gradients(lambda *x: es.einsum(spec, *x), lambda *x: torch.einsum(spec, *x), *args)


def test_plain_calls_stay_outside_the_operator():
    op, a, b = es.op(MATMUL), leaf(3, 4), leaf(4, 5)
    for _ in range(2):
        assert op(a.detach(), b.detach()).grad_fn is None
        assert op(a, b).grad_fn is not None
        with torch.no_grad():
            assert op(a, b).grad_fn is None
    assert op({"a": a, "b": b.detach().numpy()}).grad_fn is not None


def test_changing_sizes():
    op, w = es.op(MATMUL), leaf(4, 5)
    for rows in (3, 7, 1, 0, 20):
        assert_same_gradients(op, torch.mm, leaf(rows, 4), w)


def test_mistakes_are_named():
    op, x = es.op("y[I] = x[I] * alpha"), leaf(3)
    with pytest.raises(es.ShapeError, match=r"alpha\[\]"):
        op(x, leaf())
    with pytest.raises(es.ShapeError, match="out= cannot be used"):
        op(x, 2.0, out=torch.empty(3, dtype=torch.float64))
    with pytest.raises(es.ShapeError, match="its shape is"):
        op(leaf(3, 3), 2.0)
    with pytest.raises(es.ShapeError, match="requires grad"):
        einsmith.torch.backward(op, x.detach(), 2.0)
    with pytest.raises(es.ShapeError, match="PyTorch tensor"):
        einsmith.torch.backward(op, np.ones(3), 2.0)
    with pytest.raises(es.ProgramError, match="not the recipe"):
        torch.ops.einsmith.call("[]", [x], "", [], [])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["linear_gelu", "conv2d_stem", "attention_causal", "embedding_bag"]
)
def test_gradients_on_a_gpu(name, dtype):
    label = str(dtype).removeprefix("torch.")
    (workload,) = (each for each in workloads("small", dtype=label) if each.name == name)
    args = [arg.requires_grad_(arg.is_floating_point()) for arg in workload.sample("cuda")]
    wide = [a.detach().double().requires_grad_() if a.requires_grad else a for a in args]
    result = es.op(workload.program, inputs=list(workload.inputs))(*args)
    seed = torch.randn_like(result)
    result.backward(seed)
    workload.peer(*wide).backward(seed.double())
    for ours, theirs in zip(args, wide, strict=True):
        if ours.requires_grad:
            error = (ours.grad.double() - theirs.grad).norm() / theirs.grad.norm()
            assert error < 16 * torch.finfo(dtype).eps


def test_gradients_through_triton_kernels():
    op = es.op(
        "y[N, K, P] +=! x[N, C, P * 2 + R - 1].pad(0) * w[K, C, R] where P in 6",
        target="cuda:interpreter",
    )
    x, w = leaf(2, 3, 12, dtype=torch.float32), leaf(4, 3, 3, dtype=torch.float32)
    assert_same_gradients(op, lambda x, w: F.conv1d(x, w, stride=2, padding=1), x, w)
