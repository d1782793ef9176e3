import io
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import einsmith as es
import einsmith.torch

LINEAR = "p[M, N] +=! x[M, K] * w[N, K]; y[M, N] = max(p[M, N], 0) * alpha"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(5, 8))
        self.linear = es.op(LINEAR)
        self.window = es.op("y[P, N] +=! x[P * 2 + R, N] where R in 3")

    def forward(self, x):
        return self.window(self.linear(x.sin(), w=self.weight, alpha=0.5)) + 1

    def eager(self, x):
        return ((x.sin() @ self.weight.T).relu() * 0.5).unfold(0, 3, 2).sum(-1) + 1


@pytest.mark.parametrize(
    ("text", "shapes", "scalars"),
    [
        (LINEAR, [(3, 4), (5, 4)], ("f", [1.5], [])),
        ("y[I] = x[I * 2 + 1] * k where I in n", [(9,)], ("ii", [], [3, 2])),
        ("dst[I // 2] +=. src[I]; y[] +=! dst[J] ** 2", [(3,), (6,)], ("", [], [])),
    ],
)
def test_opcheck(text, shapes, scalars):
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outcome = torch.library.opcheck(
        torch.ops.einsmith.call, (es.op(text)._recipe, tensors, *scalars)
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("aot_eager", "cpu"),
        pytest.param("inductor", "cpu", marks=pytest.mark.needs("g++")),
        pytest.param("aot_eager", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_compile_takes_ops_without_a_break(backend, device):
    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for rows in (7,) if backend == "inductor" else (7, 10, 13):
        x = torch.randn(rows, 8, device=device)
        ours, theirs = compiled(x), model.eager(x)
        torch.testing.assert_close(ours, theirs)
        gradients = [torch.autograd.grad(y.square().sum(), model.weight) for y in (ours, theirs)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_compile_takes_scatters_scalars_and_einsum():
    add = es.op("dst[ids[I]] +=. src[I] * alpha")

    def step(dst, ids, a, b, alpha):
        add(dst, ids, es.einsum("ij,j", a, b), alpha)
        return dst.sum()

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    ids, a, b = torch.tensor([2, 0, 2]), torch.randn(3, 4), torch.randn(4)
    for alpha in (2.0, 0.25, 3):
        dst = torch.ones(3)
        wanted = dst.index_add(0, ids, a @ b * alpha)
        torch.testing.assert_close(compiled(dst, ids, a, b, alpha), wanted.sum())
        torch.testing.assert_close(dst, wanted)


def test_a_float_that_changes_needs_no_new_graph():
    op, x = es.op("y[I] = x[I] * rate"), torch.ones(3, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(lambda x, rate: op(x, rate), fullgraph=True, backend="aot_eager")
    for step in range(1, 12):
        (gradient,) = torch.autograd.grad(compiled(x, 0.1 / step).sum(), x)
        assert gradient.tolist() == [0.1 / step] * 3


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_open(strict):
    model = Model()
    rows = torch.export.Dim.AUTO
    exported = torch.export.export(
        model, (torch.randn(9, 8),), dynamic_shapes=({0: rows},), strict=strict
    )
    saved = io.BytesIO()
    torch.export.save(exported, saved)
    saved.seek(0)
    x = torch.randn(20, 8)
    torch.testing.assert_close(torch.export.load(saved).module()(x), model.eager(x))


def test_a_warm_op_is_still_traced():
    op, x = es.op("y[I] = x[I] * 2"), torch.ones(3)
    op(x), op(x)
    graph = make_fx(lambda x: op(x))(x)
    torch.testing.assert_close(graph(x + 1), x * 4)


@pytest.mark.slow
def test_compile_needs_no_import_of_ours():
    script = """
import einsmith as es, torch
op = es.op("y[I] = x[I] * 2")
assert torch.compile(op, fullgraph=True, backend="eager")(torch.ones(2)).tolist() == [2, 2]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
