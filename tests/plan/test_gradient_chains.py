"""Chains that share their scores, loop over grouped heads, or sum the scores of a batch."""

import numpy as np
import pytest

from tests.plan.plans import compiler_for, kinds, normal

GRADIENTS = """d[G, I, J] +=! q[G, I, D] * k[J, D]; u[G, I, J] +=! g[G, I, D] * v[J, D]
p[G, I, J] = exp(d[G, I, J] / 8 - lse[G, I]) if {mask} else 0
x[G, I, J] = p[G, I, J] * (u[G, I, J] - drift[G, I])
dq[G, I, E] +=! x[G, I, J] * k[J, E]
dk[J, E] +=! x[G, I, J] * q[G, I, E]
dv[J, E] +=! p[G, I, J] * g[G, I, E]"""
OUTPUTS = ["dq", "dk", "dv"]
MASKS = {
    "J <= I + 3": lambda g, i, j: j <= i + 3,
    "J <= I + 40 * G and I - J < 30": lambda g, i, j: (j <= i + 40 * g) & (i - j < 30),
    "(I + J + G) % 3 > 0": lambda g, i, j: (i + j + g) % 3 > 0,
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("mask", MASKS)
def test_attentions_gradients_are_two_chains(target, mask):
    queries, keys, rows = (3, 139, 24), (150, 24), (3, 139)
    arrays = normal(0, q=queries, k=keys, g=queries, v=keys, lse=rows, drift=rows)
    text = GRADIENTS.format(mask=mask)
    groups = compiler_for(text, target.name, outputs=OUTPUTS, **arrays).plan("full").groups
    assert [(each.kind, len(each.writes)) for each in groups] == [("chain", 1), ("chain", 2)]
    q, k, g, v, lse, drift = (each.astype(float) for each in arrays.values())
    p = np.exp(q @ k.T / 8 - lse[..., None]) * MASKS[mask](*np.ogrid[:3, :139, :150])
    x = p * (g @ v.T - drift[..., None])
    wanted = x @ k, (x.swapaxes(1, 2) @ q).sum(0), (p.swapaxes(1, 2) @ g).sum(0)
    for got, exact in zip(
        target.call(target.op(text, outputs=OUTPUTS), **arrays), wanted, strict=True
    ):
        np.testing.assert_allclose(got, exact, atol=1e-5 * np.abs(exact).max())


def test_both_sides_of_a_score_may_share_a_summed_axis(target):
    text = "d[B, I, J] +=! q[B, I, D] * k[B, J, D]; y[I, E] +=! tanh(d[B, I, J]) * w[J, E]"
    arrays = normal(1, q=(11, 150, 24), k=(11, 75, 24), w=(75, 20))
    assert kinds(compiler_for(text, target.name, **arrays)) == ["chain"]
    q, k, w = (each.astype(float) for each in arrays.values())
    exact = np.tanh(q @ k.swapaxes(1, 2)).sum(0) @ w
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=2e-4)


def test_wide_heads_keep_their_sums_apart():
    queries, keys, rows = (2, 4096, 256), (4096, 256), ("float32", (2, 4096))
    shapes = {"q": queries, "k": keys, "g": queries, "v": keys, "lse": rows, "drift": rows}
    compiler = compiler_for(
        GRADIENTS.format(mask="J <= I"), outputs=OUTPUTS, dtype="bfloat16", **shapes
    )
    assert kinds(compiler) == ["chain"] * 3


@pytest.mark.parametrize(("maximum", "kept"), [("", "bfloat16"), (".cast(float32)", "float32")])
def test_stored_scores_keep_the_digits_of_a_maximum_that_is_saved(maximum, kept):
    text = f"""s[H, J] +=! q[H, D] * k[J, D]; top[H] >=! s[H, J]; saved[H] = top[H]{maximum}
        o[H, E] +=! exp(s[H, J] - top[H]) * v[J, E]"""
    shapes = {"q": (4, 64), "k": (8192, 64), "v": (8192, 64)}
    groups = (
        compiler_for(text, dtype="bfloat16", outputs=["saved", "o"], **shapes).plan("rows").groups
    )
    written = {write.tensor.name: write.tensor for each in groups for write in each.writes}
    assert written["s"].dtype.label == kept


def test_a_large_product_is_not_recomputed_for_windows_that_overlap():
    text = """p[P, Q, F] +=! x[P, Q, C] * w[F, C]
        y[P, Q, F] >=! p[2 * P + R, 2 * Q + S, F] where R in 3, S in 3"""
    assert kinds(compiler_for(text, x=(401, 401, 32), w=(64, 32))) == ["reduce", "reduce"]
