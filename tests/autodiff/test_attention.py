"""Attention's derived gradients in many spellings, run by the reference at odd small sizes."""

import numpy as np
import pytest

from einsmith.autodiff import score_sums
from einsmith.autodiff.derive import derive, saving
from einsmith.language.parse import parse
from einsmith.reference.evaluator import evaluate
from tests.autodiff.test_gradient import arrays, check, gradients
from tests.language.typed import describe, typed

QUERIES, KEYS = 11, 9
SCORES = {
    "plain": ("d[B, H, I, J] / 2", {}),
    "temperature": ("d[B, H, I, J] * t[]", {"t": ()}),
    "for each key": ("d[B, H, I, J] + t[B, J] if J <= I else -inf", {"t": (2, KEYS)}),
    "for each query": ("-inf if J > I else d[B, H, I, J] * t[I]", {"t": (QUERIES,)}),
    "shared": ("d[B, H, I, J] + t[H, I, J]", {"t": (4, QUERIES, KEYS)}),
    "whole": ("tanh(d[B, H, I, J]) + t[B, H, I, J]", {"t": (2, 4, QUERIES, KEYS)}),
    "relative": ("d[B, H, I, J] + t[H, J - I + 10]", {"t": (4, QUERIES + KEYS - 1)}),
    "near": ("d[B, H, I, J] + t[I - J] if J <= I and I - J < 4 else -inf", {"t": (4,)}),
    "padded": ("d[B, H, I, J] + t[H, I - J + 1].pad(0)", {"t": (4, 3)}),
    "buckets": ("d[B, H, I, J] + t[H, bucket[abs(I - J)]]", {"t": (4, 3)}),
    "sum of places": ("d[B, H, I, J] + t[I + J]", {"t": (QUERIES + KEYS,)}),
}
WEIGHTS = "top[B, H, I] >=! s[B, H, I, J]; e[B, H, I, J] = exp(s[B, H, I, J] - top[B, H, I])"
TOTAL = f"{WEIGHTS}; z[B, H, I] +=! e[B, H, I, J]"
VALUE = "v[B, H // 2, J, E]"
RESULT = f"o[B, H, I, E] +=! e[B, H, I, J] / z[B, H, I] * {VALUE}"
ENDINGS = {
    "weights": f"""{TOTAL}; p[B, H, I, J] = e[B, H, I, J] / z[B, H, I]
        o[B, H, I, E] +=! p[B, H, I, J] * {VALUE}""",
    "divided last": f"{TOTAL}; a[B, H, I, E] +=! e[B, H, I, J] * {VALUE}"
    "; o[B, I, H, E] = 3 * a[B, H, I, E] / z[B, H, I]",
    "projected": f"{TOTAL}; {RESULT}; y[B, I] +=! tanh(o[B, H, I, E])",
    "logsumexp": f"{TOTAL}; {RESULT}; l[B, H, I] = top[B, H, I] + log(z[B, H, I])",
    "weights too": f"""{TOTAL}; p[B, H, I, J] = e[B, H, I, J] / z[B, H, I]
        o[B, H, I, E] +=! p[B, H, I, J] * {VALUE}; y[] +=! p[B, H, I, J] ** 2""",
    "heads summed": f"{TOTAL}; o[B, I, E] +=! e[B, H, I, J] / z[B, H, I] * {VALUE}",
    "squared": f"{TOTAL}; o[B, H, I, E] +=! (e[B, H, I, J] / z[B, H, I]) ** 2 * {VALUE}",
    "sink": f"""most[B, H, I] >=! s[B, H, I, J]; top[B, H, I] = max(most[B, H, I], sink[H])
        e[B, H, I, J] = exp(s[B, H, I, J] - top[B, H, I]); own[B, H, I] +=! e[B, H, I, J]
        z[B, H, I] = own[B, H, I] + exp(sink[H] - top[B, H, I]); {RESULT}""",
}


@pytest.mark.sampled(4)
@pytest.mark.mostly_slow(8)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("score", SCORES)
def test_with_and_without_what_was_saved(score, ending, monkeypatch):
    monkeypatch.setattr(score_sums, "_MANY_SCORES", 0)
    monkeypatch.setattr(score_sums, "_SIDE", 2)
    value, shapes = SCORES[score]
    text = f"""d[B, H, I, J] +=! q[B, H, I, D] * k[B, H // 2, J, D]
        s[B, H, I, J] = {value}; {ENDINGS[ending]}"""
    parsed = parse(text)
    given = arrays(q=(2, 4, QUERIES, 3), k=(2, 2, KEYS, 3), v=(2, 2, KEYS, 2), sink=(4,), **shapes)
    given["bucket"] = np.arange(QUERIES) // 4
    given = {name: given[name] for name in parsed.arguments}
    check(text, given)

    tensors = {name: describe(name, each) for name, each in given.items()}
    forward = saving(parsed, tensors, {})
    results = evaluate(typed(forward.parsed.text, outputs=forward.parsed.outputs, **given), given)
    seeds = arrays(**{name: results[name].shape for name in parsed.outputs})
    wanted, _ = gradients(text, given, seeds)
    found = derive(parsed, tensors, {}, list(wanted), list(seeds), uses_saved=True)
    values = given | {name: results[output] for name, output in forward.outputs.items()}
    values |= {name: seeds[of] for of, name in found.seeds.items()}
    values = {name: values[name] for name in found.parsed.arguments}
    got = evaluate(typed(found.parsed.text, inputs=list(values), **values), values)
    assert ">=!" not in found.parsed.text
    for name, output in found.outputs.items():
        np.testing.assert_allclose(got[output], wanted[name], rtol=1e-9, atol=1e-12)
