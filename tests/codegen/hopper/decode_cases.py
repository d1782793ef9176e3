"""Programs and schedules that between them reach every path of the decode emitter."""

import numpy as np

from tests.codegen.hopper.cases import BF16, E4M3, Case
from tests.plan.plans import softmax

_SOFTMAX = """d[H, I, J] +=! {q} * {k}; s[H, I, J] = {score}; top[H, I] >=! s[H, I, J]
e[H, I, J] = exp(s[H, I, J] - top[H, I]); z[H, I] +=! e[H, I, J]
o[H, I, E] +=! e[H, I, J] / z[H, I] * {v}; l[H, I] = top[H, I] + log(z[H, I])"""
_PLAIN = {"q": "q[H, I, D]", "k": "k[H, J, D]", "v": "v[H, J, E]", "score": "d[H, I, J] / 8"}


def attention(sizes, tile, exact=None, dtype=BF16, shapes=(), outputs=("o",), **parts):
    """`exact` takes the inputs, and gives the scores and the values."""
    heads, rows, keys, depth, width = sizes
    usual = {"q": (heads, rows, depth), "k": (heads, keys, depth), "v": (heads, keys, width)}
    exact = exact or (lambda q, k, v: (q @ k.swapaxes(1, 2) / 8, v))

    def results(**inputs):
        scores, values = exact(**inputs)
        result = softmax(scores) @ values
        return (result, np.log(np.exp(scores).sum(-1))) if outputs[1:] else (result,)

    schedule = {"emitter": "decode", "k": 16, "warps": 4, "stages": 1, "early": True} | tile
    text, options = _SOFTMAX.format(**_PLAIN | parts), {"outputs": [*outputs]}
    return Case(text, usual | dict(shapes), results, schedule, dtype, options, 2**-6)


def _window(q, k, v, at):
    end, j = at[:, None, None] % 1100 - 90, np.arange(k.shape[1])
    return np.where((j <= end) & (j > end - 300), q @ k.swapaxes(1, 2) / 8, -np.inf), v


def _biased(q, k, v, b):
    i, j = np.ogrid[: q.shape[1], : k.shape[1]]
    return np.where(j <= i + 700, np.tanh(q @ k.swapaxes(1, 2) / 8) * 3 + b, -np.inf), v


def _paged(q, k, v, pages):
    k, v = (x[pages.astype(int) % 50].reshape(len(q), -1, x.shape[-1]) for x in (k, v))
    return q @ k.swapaxes(1, 2) / 8, v


DECODE_CASES = {
    "one query": attention((3, 1, 1001, 96, 80), {}),
    "a window from data": attention(
        (12, 4, 1024, 64, 64),
        {"cluster": 8, "warps": 2},
        _window,
        shapes={"at": (np.int32, (12,))},
        score="(d[H, I, J] / 8).when([J <= at[H] % 1100 - 90, J > at[H] % 1100 - 390], -inf)",
    ),
    "both halves of the rows, in parts": attention(
        (2, 13, 777, 128, 128),
        {"cluster": 2, "split": 3, "k": 32, "warps": 2},
        _biased,
        np.float16,
        {"b": (13, 777)},
        ("o", "l"),
        score="(tanh(d[H, I, J] / 8) * 3 + b[I, J]).when(J <= I + 700, -inf)",
    ),
    "several tiles": attention((2, 40, 500, 32, 320), {"cluster": 3, "n": 128, "early": False}),
    "deep": attention((2, 8, 2000, 256, 256), {"cluster": 7, "warps": 8}, outputs=("o", "l")),
    "pages": attention(
        (5, 3, 0, 64, 64),
        {"cluster": 2, "k": 32},
        _paged,
        shapes={"k": (50, 8, 64), "v": (50, 8, 64), "pages": (np.int32, (5, 70))},
        k="k[pages[H, J // 8] % 50, J % 8, D] where J in 560",
        v="v[pages[H, J // 8] % 50, J % 8, E]",
    ),
    "an int8 cache with a scale for each key": attention(
        (2, 4, 300, 128, 64),
        {"cluster": 2},
        lambda q, k, v, c: (q @ k.swapaxes(1, 2) / 512, v * c[..., None]),
        shapes={"k": (np.int8, (2, 300, 128)), "v": (np.int8, (2, 300, 64)), "c": (2, 300)},
        k="k[H, J, D].cast(bfloat16)",
        v="(v[H, J, E].cast(bfloat16) * c[H, J]).cast(bfloat16)",
        score="d[H, I, J] / 512",
    ),
    "a float8 cache and a transposed query": attention(
        (3, 6, 900, 64, 64),
        {"warps": 16},
        lambda q, k, v: (q.swapaxes(1, 2) @ k.swapaxes(1, 2) / 8, v * 2),
        shapes={"q": (3, 64, 6), "k": (E4M3, (3, 900, 64)), "v": (E4M3, (3, 900, 64))},
        q="q[H, D, I]",
        k="k[H, J, D].cast(bfloat16)",
        v="(v[H, J, E].cast(float32) * 2).cast(bfloat16)",
    ),
}
