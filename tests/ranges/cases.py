"""Programs with ranges from data, each with its arguments and a plain loop for its result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

ROW = "J in range(p[I], p[I + 1])"
PACKED = "I in range(cu[B], cu[B + 1]), J in range(cu[B], cu[B + 1])"
CSR = f"y[I] +=! v[J] * x[col[J]] where {ROW}"
CSR_MATRIX = f"y[I, N] +=! v[J] * x[col[J], N] where {ROW}"
GROUPED = "y[M, N] +=! x[M, K] * w[E, N, K] where M in range(p[E], p[E + 1])"
SOFTMAX = f"""
m[I] >=! x[J] where {ROW}
z[I] +=! exp(x[J] - m[I]) where {ROW}
y[J] = exp(x[J] - m[I]) / z[I] where {ROW}
"""


def attention(ranges):
    return f"""
    s[I, J] +=! q[I, D] * k[J, D]
    m[I] >=! s[I, J] / 4 where {ranges}
    z[I] +=! exp(s[I, J] / 4 - m[I]) where {ranges}
    y[I, D] +=! exp(s[I, J] / 4 - m[I]) / z[I] * v[J, D] where {ranges}
    """


@dataclass(frozen=True)
class RangeCase:
    text: str
    arguments: dict
    expected: Any

    def narrowed(self):
        """Its arguments with float32 for float64."""
        pairs = self.arguments.items()
        return {n: a.astype(np.float32) if a.dtype == np.float64 else a.copy() for n, a in pairs}


def pairs(offsets):
    return list(zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True))


def folded(function, x, ranges, empty=0.0):
    return np.array([function(x[a:b]) if a < b else empty for a, b in ranges])


def filled(shape, parts):
    """Zeros, with each part added at its place."""
    result = np.zeros(shape)
    for place, part in parts:
        result[place] += part
    return result


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _cases():
    rng = np.random.default_rng(0)

    def f(*shape):
        return rng.standard_normal(shape).astype(np.float32).astype(np.float64)

    p = np.array([2, 2, 5, 6, 6, 17, 20, 20], np.int32)
    rows = [(a, b) for a, b in pairs(p)]
    full = [(i, a, b) for i, (a, b) in enumerate(rows) if a < b]
    x, v, g, col, m = f(23), f(23), f(7), rng.integers(0, 23, 23), f(23, 5)
    base = {"x": x, "p": p}
    sums = folded(np.sum, x, rows)
    yield "csr", CSR, base | {"v": v, "col": col}, folded(np.sum, v * x[col], rows)
    product = np.array([v[a:b] @ m[col[a:b]] for a, b in rows])
    yield "csr_matrix", CSR_MATRIX, {"v": v, "x": m, "col": col, "p": p}, product
    yield "max", f"y[I] >=! x[J] where {ROW}", base, folded(np.max, x, rows, -np.inf)
    yield "min", f"y[I] <=! x[J] where {ROW}", base, folded(np.min, x, rows, np.inf)
    yield "product", f"y[I] *=! x[J] where {ROW}", base, folded(np.prod, x, rows, 1.0)
    yield "any", f"y[I] |=! x[J] > 1 where {ROW}", base, folded(np.any, x > 1, rows, False)
    odd = np.where(np.arange(23) < 6, -np.inf, np.where(np.arange(23) % 7 == 1, np.nan, x.round()))
    for name, best in (("argmax", np.argmax), ("argmin", np.argmin)):
        places = np.array([a + best(odd[a:b]) if a < b else -1 for a, b in rows])
        yield name, f"y[I] {name}=! x[J] where {ROW}", {"x": odd, "p": p}, places
    mean = f"s[I] +=! x[J] where {ROW}; y[I] = s[I] / max(p[I + 1] - p[I], 1).cast(x.dtype)"
    yield "mean", mean, base, sums / np.maximum(np.diff(p), 1)
    yield "count", f"y[I] +=! x[J] / J.val() where {ROW}", base, folded(np.mean, x, rows)
    yield "total", f"y[] +=! x[J] * g[I] where {ROW}", base | {"g": g}, sums @ g
    stops = "y[I] +=! x[J] where J in range(p[I - 1].pad(0), p[I])"
    yield "stops", stops, base, folded(np.sum, x, pairs(np.r_[0, p]))
    falling = np.array([9, 3, 20, 0, 23, 23, 1])
    expected = folded(np.sum, x, pairs(falling))
    yield "falling", f"y[I] +=! x[J] where {ROW}", {"x": x, "p": falling}, expected

    start, count = np.array([7, 0, -40, 5, 900, 20, 7]), np.array([9, 3, 0, 11, -2, 3, 1])
    spans = [(a, a + n) for a, n in zip(start, count, strict=True)]
    some = [(i, a, b) for i, (a, b) in enumerate(spans) if a < b]
    loose, span = {"x": x, "a": start, "n": count}, "range(a[I], a[I] + n[I])"
    yield "overlapping", f"y[I] +=! x[J] where J in {span}", loose, folded(np.sum, x, spans)
    counted = "y[I] argmax=! x[a[I] + J] where J in range(n[I])"
    yield "counted", counted, loose, folded(np.argmax, x, spans, -1)
    steps = [x[a:b:3].sum() if a < b else 0 for a, b in spans]
    yield "step", "y[I] +=! x[J] where J in range(a[I], a[I] + n[I], 3)", loose, steps
    down = "y[I] +=! x[J] * J where J in range(a[I] + n[I] - 1, a[I] - 1, -2)"
    yield "down", down, loose, [sum(x[j] * j for j in range(b - 1, a - 1, -2)) for a, b in spans]
    around = "y[I] +=! x[I + J].pad(1) where I in 7, J in range(-n[I], n[I])"
    padded = np.r_[np.ones(20), x, np.ones(20)]
    expected = [padded[20 + i - n : 20 + i + n].sum() if n > 0 else 0 for i, n in enumerate(count)]
    yield "negative", around, {"x": x, "n": count}, expected
    batch = f(7, 11)
    lengths = {"x": batch, "n": count}
    mask = np.arange(11) < count[:, None]
    yield "lengths", "y[B] +=! x[B, T] where T in range(n[B])", lengths, (batch * mask).sum(1)
    yield "masked", "y[B, T] = x[B, T] + 1 where T in range(n[B])", lengths, (batch + 1) * mask
    unpack = "y[B, T] = x[a[B] + T] where T in 11, T in range(n[B])"
    yield (
        "unpack",
        unpack,
        loose,
        filled((7, 11), (((i, slice(b - a)), x[a:b]) for i, a, b in some)),
    )
    yield "prefix", "y[I] +=! x[J] where J in range(I + 1)", {"x": x}, x.cumsum()
    long = f(90)
    window = [long[max(i - 3, 0) : i + 1].max() for i in range(90)]
    yield "window", "y[I] >=! x[J] where J in range(max(I - 3, 0), I + 1)", {"x": long}, window
    yield (
        "even_window",
        "y[I] +=! x[J] where J in range(I, I + 3)",
        {"x": x},
        np.convolve(x, [1] * 3, "valid"),
    )
    outer = np.array([0, 3, 3, 7])
    nested = f"y[B] +=! x[J] * g[I] where {ROW}, I in range(o[B], o[B + 1])"
    yield "nested", nested, base | {"g": g, "o": outer}, folded(np.sum, sums * g, pairs(outer))

    repeats = filled(22, ((slice(a, b), g[i]) for i, a, b in full))
    yield "repeat", f"y[J] = g[I] where J in 22, {ROW}", {"g": g, "p": p}, repeats
    weights = filled(23, ((slice(a, b), softmax(x[a:b])) for _, a, b in full))
    yield "softmax", SOFTMAX, base, weights
    added = filled(23, ((slice(a, b), x[a:b] * g[i]) for i, a, b in some))
    yield "overlap_add", f"y[J] +=! x[J] * g[I] where J in {span}", loose | {"g": g}, added
    tops = [
        max((x[j] - 9 * g[i] ** 2 for i, a, b in some if a <= j < b), default=0) for j in range(23)
    ]
    yield "overlap_max", f"y[J] >=! x[J] - 9 * g[I] ** 2 where J in {span}", loose | {"g": g}, tops
    before = f(23)
    scattered = before + filled(
        23, ((col[j], x[j] * g[i]) for i, a, b in full for j in range(a, b))
    )
    transposed = f"y[col[J]] +=. x[J] * g[I] where {ROW}"
    yield "scatter", transposed, base | {"y": before, "col": col, "g": g}, scattered
    written = np.where(repeats != 0, repeats, before[:22])
    yield "overwrite", f"y[J] =. g[I] where {ROW}", {"y": before[:22], "g": g, "p": p}, written

    a, w, d = f(23, 16), f(7, 16, 16), f(23, 16)
    grouped = filled((23, 16), ((slice(s, t), a[s:t] @ w[e].T) for e, s, t in full))
    yield "grouped", GROUPED, {"x": a, "w": w, "p": p}, grouped
    order = np.array([4, 0, 6, 2, 1, 5, 3])
    apart = {"x": a, "w": w[order], "a": p[:-1][order], "n": np.diff(p)[order]}
    unsorted = "y[M, N] +=! x[M, K] * w[E, N, K] where M in range(a[E], a[E] + n[E])"
    yield "grouped_unsorted", unsorted, apart, grouped
    along = "y[E, N, K] +=! d[M, N] * x[M, K] where M in range(p[E], p[E + 1])"
    yield "along", along, {"d": d, "x": a, "p": p}, [d[s:t].T @ a[s:t] for s, t in rows]

    q, k, u, cu = f(150, 16), f(150, 16), f(150, 16), np.array([0, 9, 9, 80, 141])
    heads = {"q": q, "k": k, "v": u}
    parts = ((slice(s, t), softmax(q[s:t] @ k[s:t].T / 4) @ u[s:t]) for s, t in pairs(cu) if s < t)
    yield "packed", attention(PACKED), heads | {"cu": cu}, filled((150, 16), parts)
    first = np.repeat(cu, np.diff(np.r_[cu, 150]))
    causal = [softmax(k[s : i + 1] @ q[i] / 4) @ u[s : i + 1] for i, s in enumerate(first)]
    yield "causal", attention("J in range(a[I], I + 1)"), heads | {"a": first}, causal


CASES = {name: RangeCase(text, given, np.asarray(want)) for name, text, given, want in _cases()}
