"""Ops under `torch.func`, against the same functions in plain PyTorch."""

import pytest
import torch
from torch import func

import einsmith as es
from einsmith.api import transforms

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
LAYER = es.op("p[..., N] +=! x[..., K] * w[N, K]; y[..., N] = tanh(p[..., N]) * a")


def ours(x, w):
    return LAYER(x, w, 1.5)


def theirs(x, w):
    return torch.tanh(x @ w.T) * 1.5


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def loss(f):
    return lambda x, w: f(x, w).square().sum()


TRANSFORMS = {
    "vmap": lambda f, x, w: torch.vmap(f, (1, None), 1)(x.T, w),
    "vmap of weights": lambda f, x, w: torch.vmap(f, (None, 0))(x, torch.stack([w, -w])),
    "nested vmap": lambda f, x, w: torch.vmap(torch.vmap(f, (0, None)), (None, 0))(x, w[:, None]),
    "empty batch": lambda f, x, w: torch.vmap(f, (0, None))(x[:0], w),
    "grad": lambda f, x, w: func.grad(loss(f), (0, 1))(x, w),
    "per-sample gradients": lambda f, x, w: torch.vmap(func.grad(loss(f), 1), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: func.grad(loss(torch.vmap(f, (0, None))), 1)(x, w),
    "grad of grad": lambda f, x, w: func.grad(loss(func.grad(loss(f))))(x, w),
    "vjp": lambda f, x, w: func.vjp(f, x, w)[1](x @ w.T),
    "jacrev": lambda f, x, w: func.jacrev(f, 1)(x[0], w),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.sin())),
    "hessian": lambda f, x, w: func.hessian(loss(f))(x[0], w),
    "functionalize": lambda f, x, w: func.functionalize(f)(x, w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_their_nestings(name):
    x, w = normal(5, 4), normal(3, 4)
    torch.testing.assert_close(TRANSFORMS[name](ours, x, w), TRANSFORMS[name](theirs, x, w))


def test_they_mix_with_ordinary_autograd():
    x, w = normal(5, 4), normal(3, 4).requires_grad_()
    seeds = normal(2, 5, 3)

    def results(f):
        y = f(x, w)
        yield torch.autograd.grad(torch.vmap(f, (0, None))(x, w).sum(), w)
        yield torch.vmap(lambda seed: torch.autograd.grad(y, w, seed, retain_graph=True))(seeds)
        yield torch.autograd.grad(torch.vmap(lambda seed: f(x, w) * seed)(seeds).sum(), w)

    torch.testing.assert_close([*results(ours)], [*results(theirs)])
    assert torch.autograd.gradcheck(ours, (x.requires_grad_(), w), check_forward_ad=True)


def test_a_batch_is_one_call_and_what_it_shares_is_computed_once(monkeypatch):
    op = es.op("n[] +=! w[B] ** 2; y[] +=! x[B] * w[B] / n[] / x.shape[0]")
    calls, run = [], es.Op._run_directly
    monkeypatch.setattr(es.Op, "_run_directly", lambda op, v: calls.append(op) or run(op, v))
    x, w = normal(7, 4), normal(4)
    torch.testing.assert_close(torch.vmap(op, (None, 0))(w, x), x @ w / w.square().sum() / 4)
    assert [each._parsed.ranks for each in calls] == [{"n": 0, "w": 1, "y": 1, "x": 2}]


def test_results_that_the_batch_does_not_reach_and_integer_ones():
    op = es.op("s[] +=! w[K]; i[] argmax=! x[K] * w[K]", outputs=["s", "i"])
    x, w = normal(7, 4), normal(4)
    wanted = w.sum().expand(7), (x * w).argmax(1)
    torch.testing.assert_close(torch.vmap(op, (None, 0))(w, x), wanted)
    torch.testing.assert_close(func.jacfwd(lambda x: op(w, x)[0])(x[0]), 0 * w)


def test_scatters_under_vmap():
    histogram = es.op("h[B] = const(0, x.dtype) where B in 3; h[i[K]] +=. x[K]")
    update = es.op("h[i[K]] +=. x[K]")
    x, i = normal(4), torch.randint(3, (5, 4))
    wanted = x.new_zeros(5, 3).scatter_add(1, i, x.expand(5, 4))
    torch.testing.assert_close(torch.vmap(histogram, (None, 0))(x, i), wanted)
    torch.vmap(update, (0, 0, None))(h := x.new_zeros(5, 3), i, x)
    torch.testing.assert_close(h, wanted)
    with pytest.raises(RuntimeError, match="inplace"):
        torch.vmap(update, (None, 0, None))(h[0], i, x)


def test_a_batch_of_seeds_or_of_other_scalars():
    op = es.op("def keep(v, u) = v * k if u > 0.5 else 0; y[I] = keep(x[I], uniform(seed, I))")
    x, seeds, scales = torch.randn(9).half(), torch.arange(4), torch.arange(4.0)
    got = torch.vmap(lambda seed, k: op(x=x, seed=seed, k=k))(seeds, scales)
    torch.testing.assert_close(got, torch.stack([op(x=x, seed=n, k=float(n)) for n in range(4)]))


def test_errors_show_the_program_as_it_was_written():
    with pytest.raises(es.ShapeError, match=r"extent 4 in dimension 0 of `x`(.|\n)*x\[\.\.\., K\]"):
        torch.vmap(ours, (0, None))(normal(5, 4), normal(3, 2))
    with pytest.raises(es.ShapeError, match="n sets an extent"):
        torch.vmap(es.op("y[I] = I where I in n"))(torch.arange(3))
    with pytest.raises(es.ShapeError, match="out="):
        torch.vmap(lambda x: LAYER(x, x[None], 1, out=x[:1]))(normal(5, 4))
    with pytest.raises(es.ProgramError, match="cannot be batched"):
        torch.vmap(es.op("y[N] = x[N]", dialect="antares"))(normal(5, 4))


def test_dynamic_dimensions_move_with_the_batch():
    op = es.op("y[I] = x[I] * 2", dynamic={"x": [0]})
    types = transforms.CallTypes((("x", "float32", (8,)),), ())
    assert set(transforms.batched_op(op, types, ("x",))[0]._options.dynamic) == {("x", 0), ("x", 1)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vmap", "per-sample gradients"])
def test_transforms_compile_without_a_break(name):
    x, w = normal(5, 4), normal(3, 4)
    for f in (ours, lambda x, w: es.einsum("...k,nk->...n", x, w, optimize="greedy").tanh() * 1.5):
        compiled = torch.compile(TRANSFORMS[name], fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(f, x, w), TRANSFORMS[name](theirs, x, w))


@pytest.mark.parametrize(
    "value",
    [
        "gelu(x[..., I]) + gelu_tanh(x[..., I]) * silu(x[..., I]) - softplus(x[..., I] * 30)",
        "f(x[..., I]) ** -1.5 + f(x[..., I]) ** 0.75 + f(x[..., I]) ** -3 + f(x[..., I]) ** 1.1",
        "f(x[..., I]) * uniform(seed, I) if uniform(seed, 1, I) > 0.3 else 0",
    ],
)
def test_gradcheck_of_functions_activations_powers_and_dropout(value):
    op = es.op(f"def f(v) = v * v + 0.5; y[..., I] = {value}")
    x, scalars = normal(2, 2, 5).requires_grad_(), [7] * ("seed" in value)
    assert torch.autograd.gradcheck(lambda x: op(x, *scalars), x)
