"""Chains split along their keys, whose parts' states are merged."""

import re

import numpy as np
import pytest

import einsmith as es
from tests.plan.plans import compiler_for, kinds, normal, run, softmax
from tests.plan.test_chains import PLAIN, SCORES, SPELLINGS, WEIGHTS, inputs, products


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx942"])
def test_few_queries_with_many_keys_split_one_chain(target):
    def schedule(heads, queries):
        long = (heads, 4096, 64)
        text = PLAIN.format(score="d[H, I, J] / 8")
        compiler = compiler_for(text, target, "float16", q=(heads, queries, 64), k=long, v=long)
        assert kinds(compiler) == ["chain"]
        (only,) = compiler.default().schedules
        return only

    few, many = schedule(4, 2), schedule(64, 4096)
    assert few.split * few.sharers >= 8 and many.split * many.sharers == 1


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("queries", [1, 4])
def test_a_logsumexp_beside_the_result_stores_no_scores(target, queries):
    text = PLAIN.format(score="d[H, I, J]") + "; l[H, I] = top[H, I] + log(z[H, I])"
    long = (2, 8192, 128)
    shapes = {"q": (2, queries, 128), "k": long, "v": long}
    assert kinds(compiler_for(text, target, outputs=["o", "l"], **shapes)) == ["chain"]


def test_one_float32_query_stores_its_scores_on_a_gpu_unless_a_mask_skips_some():
    long = (256, 2048, 128)
    shapes = {"q": (256, 1, 128), "k": long, "v": long}
    plain, masked = (PLAIN.format(score=f"d[H, I, J]{x}") for x in ("", ".when(J < n[H], -inf)"))
    assert "chain" not in kinds(compiler_for(plain, **shapes))
    assert kinds(compiler_for(plain, dtype="float16", **shapes)) == ["chain"]
    assert kinds(compiler_for(masked, n=("int64", (256,)), **shapes)) == ["chain"]


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_merges_its_parts(target, spelling):
    text, arrays = SPELLINGS[spelling].format(score="d[H, I, J] / 2"), inputs(1, rows=3, keys=333)
    exact = softmax(products(arrays) / 2) @ arrays["v"]
    np.testing.assert_allclose(run(target, text, arrays, split=5, k=32), exact, atol=1e-5)


@pytest.mark.mostly_slow(2)
@pytest.mark.parametrize("peel", [False, True])
def test_parts_share_a_window_whose_end_comes_from_data(target, peel):
    """Some parts are empty, and one row sees no key. What lies outside is never multiplied."""
    text = PLAIN.format(score="d[H, I, J].when([J <= at[H], J > at[H] - 150], -inf)")
    arrays = normal(2, q=(5, 2, 16), k=(5, 640, 16), v=(5, 640, 16))
    at, j = np.array([0, 40, 300, 639, -7])[:, None, None], np.arange(640)
    exact = softmax(np.where((j <= at) & (j > at - 150), products(arrays), -np.inf)) @ arrays["v"]
    arrays["v"][(j > at[:, 0] + 32) | (j < at[:, 0] - 182)] = np.nan
    found = run(target, text, arrays | {"at": at.ravel()}, split=4, k=32, peel=peel)
    np.testing.assert_allclose(found, exact, atol=1e-5)
    assert np.isnan(found[4]).all()


@pytest.mark.parametrize("keys", [256, 301])
def test_a_cpu_multiplies_dense_values_where_they_lie(keys):
    text = PLAIN.format(score="d[H, I, J] / 4")
    arrays = inputs(6, rows=3, keys=keys, depth=16, width=128)
    op = es.op(text, target="cpu")
    exact = softmax(products(arrays) / 4) @ arrays["v"]
    np.testing.assert_allclose(op(**arrays), exact, atol=1e-5)
    assert re.search(r"es_total_dot\w*\([^;]*\bv\b", op.source(arrays))


def test_parts_with_far_apart_maxima_infinities_and_nan(target):
    text, arrays = PLAIN.format(score="d[H, I, J] + b[I, J]"), inputs(3, rows=6, keys=256)
    bias = np.zeros((6, 256), np.float32)
    bias[0, 200:], bias[1, :64], bias[2, 64:], bias[3] = 300, 1e30, -np.inf, -300
    bias[4, 100], bias[5, 255] = np.nan, np.inf
    exact = softmax((products(arrays) + bias).astype(np.float32).astype(float)) @ arrays["v"]
    found = run(target, text, arrays | {"b": bias}, split=4, k=32)
    np.testing.assert_allclose(found, exact, atol=2e-4)


def test_a_logsumexp_of_a_product_is_split_too(target):
    text = SCORES.format(score="d[H, I, J]") + WEIGHTS + "l[H, I] = top[H, I] + log(z[H, I])"
    arrays = inputs(4, rows=20, keys=300)
    del arrays["v"]
    exact = np.log(np.exp(products(arrays)).sum(-1))
    np.testing.assert_allclose(run(target, text, arrays, split=3, k=32), exact, rtol=1e-5)


def test_a_chain_of_two_passes_refuses_a_split():
    text = SCORES.format(score="d[H, I, J]") + "o[H, I] +=! (s[H, I, J] - top[H, I]) ** 2"
    arrays = inputs(5)
    del arrays["v"]
    config = compiler_for(text, "cpu", **arrays).default().to_text()
    with pytest.raises(es.ProgramError, match="cannot be split"):
        es.op(text, target="cpu", config=config.replace('"chain"', '"chain", "split": 2'))(**arrays)
