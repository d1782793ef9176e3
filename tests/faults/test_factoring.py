"""Code that scales its terms to keep them in range stays in range."""

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.plan.algebra import factors
from tests.faults.support import assert_accurate, randn

random = np.random.default_rng(0)

each_extreme = pytest.mark.parametrize("scale", [1e20, 1e-25])


@each_extreme
@pytest.mark.parametrize(
    "term",
    ["(x[R, I] / m[R]) ** 2", "x[R, I] / m[R] * x[R, I] / m[R]", "(x[R, I] * (1 / m[R])) ** 2"],
)
def test_a_scaled_norm(target, term, scale):
    x = (random.standard_normal((4, 100)) * scale).astype("float32")
    text = f"m[R] >=! abs(x[R, I]); s[R] +=! {term}; y[R] = m[R] * sqrt(s[R])"
    expected = np.linalg.norm(x.astype("float64"), axis=1)
    np.testing.assert_allclose(target.call(text, x), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "term",
    ["x[I] / 1000", "0.001 * x[I]", "x[I] / I.val()", "x[I] / n", "x[I] / d[]", "x[I] / 10 / 100"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_divided_terms_do_not_overflow(target, term, dynamic):
    given = {"x": np.full(1000, 3e38, "float32"), "n": 1000.0, "d": np.array(1000, "float32")}
    op = target.op(f"y[] +=! {term}", dynamic=dynamic)
    found = target.call(op, **{name: v for name, v in given.items() if name in term})
    np.testing.assert_allclose(found, 3e38, rtol=1e-5)


def test_raised_terms_do_not_underflow(target):
    x = np.full(100, 1e-30, "float32")
    np.testing.assert_allclose(target.call("y[] +=! (x[I] * 1e30) ** 2", x), 100, rtol=1e-5)


def test_a_mean_of_whole_numbers_is_exact(target):
    assert target.call("y[] +=! x[I] / I.val()", np.full(999, 3, "float32")) == 3


@pytest.mark.mostly_slow(3)
@each_extreme
@pytest.mark.parametrize(
    ("left", "right"), [("m[I]", "m[J]"), ("g[]", "g[]"), ("s", "s"), ("{0}", "{0}")]
)
def test_scaled_operands_of_a_product(target, scale, left, right):
    unit = random.standard_normal((40, 48))
    given = {"x": unit * scale, "m": np.full(40, scale), "g": np.array(scale)}
    given = {name: array.astype("float32") for name, array in given.items()} | {"s": scale}
    text = f"y[I, J] +=! (x[I, K] / {left}) * (x[J, K] / {right})".format(scale)
    found = target.call(text, **{name: v for name, v in given.items() if name in text})
    np.testing.assert_allclose(found, unit @ unit.T, atol=1e-4)


def test_scaled_values_under_a_softmax(target):
    q, k, unit = random.standard_normal((3, 64, 16)).astype("float32")
    text = """
        s[I, J] +=! q[I, D] * k[J, D]; top[I] >=! s[I, J]; z[I] +=! exp(s[I, J] - top[I])
        y[I, E] +=! exp(s[I, J] - top[I]) / z[I] * (v[J, E] / m[E]) ** 2
    """
    weights = np.exp(q.astype("float64") @ k.T)
    expected = weights / weights.sum(1, keepdims=True) @ unit**2
    found = target.call(text, q, k, unit * np.float32(1e25), np.full(16, 1e25, "float32"))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("term", "types"),
    [
        ("alpha * a[M, K] * b[N, K]", ("bfloat16", "bfloat16")),
        ("(a[M, K] * 0.125) * b[N, K]", ("bfloat16", "bfloat16")),
        ("a[M, K] * b[N, K] * s[N]", ("bfloat16", "bfloat16")),
        ("(a[M, K] / s[M]) * b[N, K]", ("float16", "float16")),
        ("a[M, K] * (b[N, K] * s[N])", ("bfloat16", "int8")),
    ],
)
def test_a_scale_around_a_product_is_applied_once(term, types):
    specs = {name: es.Spec(dtype, (256, 256)) for name, dtype in zip("ab", types, strict=True)}
    specs |= {"s": es.Spec(types[0], (256,))} if "s[" in term else {}
    specs |= {"alpha": 0.5} if "alpha" in term else {}
    (group,) = es.op(f"c[M, N] +=! {term}")._variant(specs).compiler.plan("full").groups
    assert [len(factors(fold.body)) for fold in group.folds] == [2]


def test_scaled_terms_in_pytorch(device):
    def norm(x):
        top = x.abs().amax(1, keepdim=True)
        return top * (x / top).square().sum(1, keepdim=True).sqrt()

    def cosines(x):
        unit = x / x.abs().amax(1, keepdim=True)
        return unit @ unit.T

    huge = randn(32, 100, device=device) * 1e20
    assert_accurate(norm, huge, rtol=1e-5)
    assert_accurate(cosines, huge, atol=1e-4)
    full = torch.full((1, 1000), 1e36, device=device)
    assert_accurate(lambda x: (x / 1000).sum(1), full, rtol=1e-5)
