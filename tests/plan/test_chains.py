"""Attention and its relatives: one kernel in any spelling, and equal to the unfused plan."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from einsmith.compiler.pipeline import Compiler
from einsmith.ir.build import apply
from einsmith.ir.expr import Sym
from tests.plan.plans import compiler_for, kinds, launches, normal, run, softmax

SCORES = "d[H, I, J] +=! q[H, I, D] * k[H, J, D]; s[H, I, J] = {score}; top[H, I] >=! s[H, I, J];"
WEIGHTS = "e[H, I, J] = exp(s[H, I, J] - top[H, I]); z[H, I] +=! e[H, I, J];"
SPELLINGS = {
    "divide inside": SCORES + WEIGHTS + "o[H, I, E] +=! e[H, I, J] / z[H, I] * v[H, J, E]",
    "divide after": SCORES + WEIGHTS + "u[H, I, E] +=! v[H, J, E] * e[H, I, J];"
    "o[H, I, E] = u[H, I, E] * (1 / z[H, I])",
    "probabilities": SCORES + "z[H, I] +=! exp(-top[H, I] + s[H, I, J]);"
    "p[H, I, J] = exp(s[H, I, J] - top[H, I]) / z[H, I]; o[H, I, E] +=! p[H, I, J] * v[H, J, E]",
    "base two": SCORES + "e[H, I, J] = exp2((s[H, I, J] - top[H, I]) * 1.4426950408889634);"
    "z[H, I] +=! e[H, I, J]; o[H, I, E] +=! e[H, I, J] * v[H, J, E] / z[H, I]",
    "logsumexp": SCORES + WEIGHTS + "l[H, I] = top[H, I] + log(z[H, I]);"
    "o[H, I, E] +=! exp(s[H, I, J] - l[H, I]) * v[H, J, E]",
}
PLAIN = SPELLINGS["divide inside"]
MASKS = {
    "none": ("d[H, I, J] * {c}", lambda i, j: i + j >= 0),
    "causal": ("(d[H, I, J] * {c}).when(J <= I, -inf)", lambda i, j: j <= i),
    "filled": ("-inf if J > I - 40 else d[H, I, J] * {c}", lambda i, j: j <= i - 40),
    "window": (
        "(d[H, I, J] * {c}).when([J <= I, I - J < 21], -inf)",
        lambda i, j: (j <= i) & (i - j < 21),
    ),
    "added": ("d[H, I, J] * {c} + (0 if 2 * J >= I + 60 else -inf)", lambda i, j: 2 * j >= i + 60),
}


def inputs(seed, rows=75, keys=83, depth=24, width=20):
    return normal(seed, q=(2, rows, depth), k=(2, keys, depth), v=(2, keys, width))


def products(arrays):
    return arrays["q"].astype(float) @ arrays["k"].astype(float).transpose(0, 2, 1)


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_pass_of_one_kernel(target, spelling):
    text, arrays = SPELLINGS[spelling].format(score="d[H, I, J] / 4"), inputs(0)
    compiler = compiler_for(text, target.name, **arrays)
    assert len(launches(compiler)) == 1
    assert "1 pass over" in compiler.explain(compiler.default())
    exact = softmax(products(arrays) / 4) @ arrays["v"]
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=1e-5)


@pytest.mark.sampled(3)
@pytest.mark.mostly_slow(6)
@pytest.mark.parametrize("scale", [0.3, 1e14])
@pytest.mark.parametrize("mask", MASKS)
def test_fused_and_unfused_agree(target, mask, scale):
    rng = np.random.default_rng([list(MASKS).index(mask), int(scale)])
    rows, keys, depth, width = (int(n) for n in rng.integers((50, 40, 9, 2), (150, 150, 40, 40)))
    score, keeps = MASKS[mask]
    text, arrays = PLAIN.format(score=score.format(c=scale)), inputs(1, rows, keys, depth, width)
    kept = keeps(np.arange(rows)[:, None], np.arange(keys))
    exact = softmax(np.where(kept, products(arrays) * scale, -np.inf)) @ arrays["v"]
    assert np.isnan(exact).any() == (~kept.any(1)).any()
    np.testing.assert_allclose(run(target, text, arrays, "none"), exact, atol=2e-5)
    for peel in (False, True):
        np.testing.assert_allclose(
            run(target, text, arrays, m=32, k=16, peel=peel), exact, atol=2e-5
        )


def test_a_mask_skips_whole_tiles(target):
    """A skipped tile is never read, so its NaN cannot reach the product."""
    arrays = inputs(2, rows=32, keys=200)
    exact = softmax(np.where(np.tri(32, 200), products(arrays), -np.inf)) @ arrays["v"]
    arrays["v"][:, 64:] = np.nan
    text = PLAIN.format(score="d[H, I, J].when(J <= I, -inf)")
    np.testing.assert_allclose(run(target, text, arrays, m=32, k=32), exact, atol=2e-5)


def test_grouped_heads_bias_and_lengths_from_data(target):
    arrays = normal(3, q=(4, 33, 16), k=(2, 70, 16), v=(2, 70, 24), bias=(33, 70))
    arrays["lengths"] = np.array([70, 1, 0, 37])
    text = PLAIN.format(score="(5 * tanh(d[H, I, J]) + bias[I, J]).when(J < lengths[H], -inf)")
    text = text.replace("k[H,", "k[H // 2,").replace("v[H,", "v[H // 2,")
    assert kinds(compiler_for(text, target.name, **arrays)) == ["chain"]
    wide = {**arrays, "k": arrays["k"].repeat(2, 0)}
    scores = 5 * np.tanh(products(wide)) + arrays["bias"]
    scores = np.where(np.arange(70) < arrays["lengths"][:, None, None], scores, -np.inf)
    exact = softmax(scores) @ arrays["v"].repeat(2, 0)
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=5e-5)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 64), (40, 300, 300), (40, 4, 1)])
def test_any_head_size_and_a_single_query(target, rows, depth, width):
    text, arrays = PLAIN.format(score="d[H, I, J] * 0.1"), inputs(4, rows, 90, depth, width)
    assert len(kinds(compiler_for(text, target.name, **arrays))) == 1
    exact = softmax(products(arrays) * 0.1) @ arrays["v"]
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=1e-5)


def test_a_few_queries_with_many_keys_are_right(target):
    text, arrays = PLAIN.format(score="d[H, I, J] / 4"), inputs(9, rows=2, keys=1500)
    exact = softmax(products(arrays) / 4) @ arrays["v"]
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=1e-5)


def test_a_guard_that_zeroes_fully_masked_rows_still_does(target):
    text = SCORES.format(score="d[H, I, J].when(J < I, -inf)") + WEIGHTS
    text += "o[H, I, E] +=! (e[H, I, J] / z[H, I]).when(J < I, 0) * v[H, J, E]"
    arrays = inputs(5)
    exact = np.nan_to_num(softmax(np.where(np.tri(75, 83, -1), products(arrays), -np.inf)))
    assert kinds(compiler_for(text, target.name, **arrays)) == ["chain"]
    np.testing.assert_allclose(target.call(text, **arrays), exact @ arrays["v"], atol=2e-5)


def test_attention_and_its_logsumexp_share_a_kernel(target):
    text, arrays = SPELLINGS["logsumexp"].format(score="d[H, I, J]"), inputs(6)
    assert len(launches(compiler_for(text, target.name, outputs=["o", "l"], **arrays))) == 1
    o, lse = run(target, text, arrays, outputs=["o", "l"])
    np.testing.assert_allclose(o, softmax(products(arrays)) @ arrays["v"], atol=2e-5)
    np.testing.assert_allclose(lse, np.logaddexp.reduce(products(arrays), -1), atol=2e-5)


@pytest.mark.parametrize(
    ("ending", "reference"),
    [
        ("y[H, I] >=! d[H, I, J]", lambda d, v: d.max(-1)),
        ("y[H, I] argmax=! d[H, I, J]", lambda d, v: d.argmax(-1)),
        ("y[H, I] argmin=! d[H, I, J]", lambda d, v: d.argmin(-1)),
        (
            "t[H, I] >=! d[H, I, J]; z[H, I] +=! exp(d[H, I, J] - t[H, I]);"
            "y[H, I] = t[H, I] + log(z[H, I])",
            lambda d, v: np.logaddexp.reduce(d, -1),
        ),
        ("y[H, I, E] +=! max(d[H, I, J], 0) * v[H, J, E]", lambda d, v: np.maximum(d, 0) @ v),
    ],
)
def test_a_product_and_its_consumer_are_one_kernel(target, ending, reference):
    text, arrays = "d[H, I, J] +=! q[H, I, D] * k[H, J, D];" + ending, inputs(7)
    v = arrays["v"] if "v[" in ending else arrays.pop("v")
    assert kinds(compiler_for(text, target.name, **arrays)) == ["chain"]
    np.testing.assert_allclose(
        target.call(text, **arrays), reference(products(arrays), v), atol=1e-4
    )


@pytest.mark.parametrize("depth", [3, 20])
def test_a_kernel_sum_stores_no_matrix(target, depth):
    arrays = normal(8, a=(50, depth), b=(70, depth), w=(70,))
    text = "d[I, J] +=! (a[I, K] - b[J, K]) ** 2; y[I] +=! exp(-d[I, J] / 9) * w[J]"
    assert len(kinds(compiler_for(text, target.name, **arrays))) == 1
    exact = (
        np.exp(-((arrays["a"][:, None].astype(float) - arrays["b"]) ** 2).sum(-1) / 9) @ arrays["w"]
    )
    np.testing.assert_allclose(target.call(text, **arrays), exact, atol=1e-5)


def long_inputs():
    return normal(9, q=(1, 32768, 16), k=(1, 32768, 16), v=(1, 32768, 16))


def check_some_rows(got, arrays):
    rows = [0, 1, 777, 32767]
    scores = products({**arrays, "q": arrays["q"][:, rows]})
    exact = softmax(np.where(np.arange(32768) <= np.c_[rows], scores, -np.inf)) @ arrays["v"]
    np.testing.assert_allclose(got[:, rows], exact, atol=5e-5)


CAUSAL = PLAIN.format(score="d[H, I, J].when(J <= I, -inf)")


def test_long_attention_needs_little_memory_on_a_cpu():
    import einsmith as es

    op, arrays = es.op(CAUSAL), long_inputs()
    assert not op._variant(arrays).artifact.scratch
    tracemalloc.start()
    got = op(**arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= got.nbytes + 4 * got.nbytes
    check_some_rows(got, arrays)


@pytest.mark.gpu
def test_long_attention_needs_little_memory_on_a_gpu():
    import torch

    import einsmith as es

    arrays, before = long_inputs(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    got = es.op(CAUSAL)(**{name: torch.tensor(a).cuda() for name, a in arrays.items()})
    assert torch.cuda.max_memory_allocated() - before <= 2 * 4 * got.nbytes
    check_some_rows(got.cpu().numpy(), arrays)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("scale", [0.2, 1e5, 1e14])
def test_16_bit_attention_survives_any_size_of_score(target, scale):
    arrays = inputs(10)
    arrays["q"] *= scale
    arrays = {name: a.astype(ml_dtypes.bfloat16) for name, a in arrays.items()}
    got = target.call(PLAIN.format(score="(d[H, I, J] * 0.3).when(J <= I, -inf)"), **arrays)
    scores = np.where(np.tri(75, 83), products(arrays) * 0.3, -np.inf)
    exact = softmax(scores) @ arrays["v"].astype(float)
    np.testing.assert_allclose(got.astype(float), exact, atol=2**-6, rtol=2**-7)


def test_a_logsumexp_joins_its_chain_once_a_dynamic_width_is_known_not_to_be_empty():
    text = """
        s[I, J] +=! q[I, K] * k[J, K]; top[I] >=! s[I, J]; e[I, J] = exp(s[I, J] - top[I])
        z[I] +=! e[I, J]; o[I, D] +=! e[I, J] / z[I] * v[J, D]; sums[I] = top[I] + log(z[I])"""
    width = Sym("width", 64)
    shapes = {"q": (4096, 64), "k": (512, 64), "v": (512, width)}
    compiler = compiler_for(text, outputs=("o", "sums"), **shapes)
    assert len(kinds(compiler)) > 1
    program = replace(compiler.program, assumptions=(apply("lt", 0, width),))
    assert kinds(Compiler(program, compiler.device)) == ["chain"]


def test_a_short_attention_stores_its_projected_queries_and_not_its_scores():
    text = "q[H, I, D] +=! x[I, C] * w[H, D, C];" + PLAIN.format(score="d[H, I, J] / 8")
    heads = (16, 128, 64)
    compiler = compiler_for(text, x=(128, 1024), w=(16, 64, 1024), k=heads, v=heads)
    assert [*compiler.plan("full").reasons] == ["q"]


@pytest.mark.parametrize(
    ("dtype", "depth", "count"),
    [("float32", 64, 1), ("float32", 576, 2), ("bfloat16", 256, 1), ("bfloat16", 576, 2)],
)
def test_on_a_gpu_a_deep_product_has_a_kernel_of_its_own(dtype, depth, count):
    text = "h[M, N] +=! x[M, K] * u[N, K]; y[M, E] +=! max(h[M, N], 0) * w[E, N]"
    compiler = compiler_for(text, dtype=dtype, x=(100_000, depth), u=(64, depth), w=(256, 64))
    assert len(kinds(compiler)) == count


@pytest.mark.parametrize("split", [1, 3])
@pytest.mark.parametrize(
    "target", ["cuda:interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_single_query_needs_no_tile_of_rows(target, split):
    text = PLAIN.format(score="(d[H, I, J] / 4).when(J < n[H], -inf)")
    arrays = inputs(5, rows=1, keys=300) | {"n": np.array([37, 290])}
    kept = np.arange(300) < arrays["n"][:, None, None]
    exact = softmax(np.where(kept, products(arrays) / 4, -np.inf)) @ arrays["v"]
    compiler = compiler_for(text, target.name, **arrays)
    (group,) = compiler.plan("full").groups
    single = next(s for s in compiler.ranking(group) if s.m == 1)
    config = replace(compiler.default(), schedules=(replace(single, split=split),))
    result = target.call(target.op(text, config=config.to_text()), **arrays)
    np.testing.assert_allclose(result, exact, atol=1e-5)
