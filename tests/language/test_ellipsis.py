"""`...`"""

import pickle

import numpy as np
import pytest

import einsmith as es
from einsmith.language.parse import parse
from tests.language.typed import result, typed

random = np.random.default_rng(0)
LINEAR = "y[..., N] +=! x[..., K] * w[N, K]"


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3), (0, 2)])
@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("y[..., N] +=! x[..., K] * w[N, K]", lambda x, w: x @ w.T),
        ("y[] +=! x[...] * w[0, 0]", lambda x, w: x.sum() * w[0, 0]),
        ("y[N, K] +=! x[..., K] * w[N, K]", lambda x, w: x.reshape(-1, 4).sum(0) * w),
        (
            "y[K, ...] = x[..., K] / x.shape[-1] + w[0, K]",
            lambda x, w: np.moveaxis(x / 4 + w[0], -1, 0),
        ),
        ("e[...] = exp(x[...]); z[...] +=! e[..., E]; y[..., E] = e[..., E] / z[...]", None),
        ("i[...] argmax=! x[..., K]; y[..., N] = w[N, i[...]]", lambda x, w: w.T[x.argmax(-1)]),
        ("y[...] = x[...]; y[..., K] +=. w[1, K] + x[..., K]", lambda x, w: 2 * x + w[1]),
        ("def f(v) = v * v; y[...] = f(x[...]) * E", lambda x, w: x * x * 2),
    ],
)
def test_it_is_any_number_of_axes(text, function, leading):
    x, w = random.standard_normal((*leading, 4)), random.standard_normal((5, 4))
    wanted = function(x, w) if function else softmax(x)
    np.testing.assert_allclose(result(text, x=x, w=w, E=2), wanted, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("y[I] = x[..., I]", 10, "the axis `...` is absent on the left"),
        ("y[..., I] = x[I]", 3, "nothing says how many axes `...` is"),
        ("y[I] = x[I] * uniform(1, ...)", 26, "nothing says how many axes `...` is"),
        ("y[...] = x[...] * uniform(...)", 19, "`uniform` takes 1 to 32 integers, not 0"),
        ("y[...] = x[..., ...]", 17, "`...` may stand only once"),
        ("y[...] = x[... + 1]", 16, "expected `,` or `]`"),
        ("y[...] = x[...] * ...", 19, "expected a value, but found `...`"),
        ("y[...] = x[...] where ... in 3", 23, "expected an axis"),
        ("y[\u2026] = x[\u2026]", 3, "unexpected"),
    ],
)
def test_its_misuse_is_refused_before_any_call(text, column, message):
    with pytest.raises(es.ProgramError) as caught:
        parse(text)
    assert str(caught.value).startswith(f"line 1, column {column}: {message}")


@pytest.mark.parametrize(
    ("text", "x", "w", "message"),
    [
        (LINEAR, (), (2, 3), "`x` has rank 0, but 1 index beside `...`"),
        (LINEAR, (3,), (1, 2, 3), "`w` is indexed in 2 dimensions"),
        ("y[...] = x[...] + w[...]", (2, 3), (3,), "`...` is 1 axis of `w`, but 2 of `x`"),
        ("y[...] = x[...] + w[...]", (2, 3), (1, 3), "an axis of `...` has extent 2"),
    ],
)
def test_arguments_that_do_not_fit_it(text, x, w, message):
    with pytest.raises(es.ShapeError, match=message):
        typed(text, x=x, w=w)


def test_uniform_takes_it_for_its_axes():
    x = np.ones((2, 3, 4))
    named = result("y[A, B, C] = x[A, B, C] * uniform(5, A, B, C)", x=x)
    np.testing.assert_array_equal(result("y[...] = x[...] * uniform(5, ...)", x=x), named)


def test_one_op_serves_every_rank_and_size(target):
    op = pickle.loads(pickle.dumps(target.op(LINEAR, dynamic={"x": [0]})))
    w = random.standard_normal((5, 8), np.float32)
    for leading in [(6, 2), (7,), (9, 2), (3,)]:
        x = random.standard_normal((*leading, 8), np.float32)
        np.testing.assert_allclose(target.call(op, x, w), x @ w.T, atol=1e-5)
    assert [len(family._kept.values()) for family in op._families.values()] == [1, 1]


def test_each_rank_shares_the_records_of_the_program_that_names_its_axes():
    w, x = np.ones((8, 8), np.float32), np.ones((2, 8, 8), np.float32)
    es.op("c[A, B, J] +=! a[A, B, L] * b[J, L]").tune(x, w, trials=1, in_process=True)
    assert "schedule: tuned" in es.op(LINEAR).explain(x, w)
    assert "schedule: tuned" not in es.op(LINEAR).explain(x[0], w)
