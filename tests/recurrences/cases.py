"""Recurrences as users write them, each beside a plain loop that works on NumPy or PyTorch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Example:
    text: str
    shapes: dict
    """Each letter stands for a size."""
    loop: object

    def arguments(self, random, dtype="float32", **sizes):
        sizes = {"b": 3, "t": 19, "k": 6, "v": 5, "4": 4, **sizes}
        made = {}
        for name, letters in self.shapes.items():
            shape = [sizes[letter] for letter in letters]
            if name == "ids":
                made[name] = random.integers(0, sizes["k"], shape)
            else:
                made[name] = (random.standard_normal(shape) * 0.4).astype(dtype)
        return made


def steps(xp, state, count, step, axis=0, order=1):
    """The stack of what `step(state, t)` gives second. It gives the next state first."""
    results = []
    for t in range(count)[::order]:
        state, result = step(state, t)
        results.append(result)
    return xp.stack(results[::order], axis)


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def twice(value):
    return value, value


def gated(xp, a, x, h0):
    return steps(xp, h0, x.shape[1], lambda h, t: twice(a[:, t] * h + x[:, t]), 1)


def returns(xp, r):
    return steps(xp, 0, len(r), lambda g, t: twice(r[t] + 0.9 * g), order=-1)


def second_order(xp, x):
    def step(state, t):
        y = x[t] + 0.5 * state[0] - 0.25 * state[1]
        return (y, state[0]), y

    return steps(xp, (1, 1), len(x), step)


def rnn(xp, w, x):
    def step(h, t):
        return twice(xp.tanh(h @ w.T + x[t]))

    return steps(xp, xp.zeros_like(x[0]), len(x), step)


def lstm(xp, x, w, u, c0):
    def step(state, t):
        z = xp.einsum("bv,gkv->gbk", x[t], w) + xp.einsum("bj,gkj->gbk", state[0], u)
        c = sigmoid(xp, z[1]) * state[1] + sigmoid(xp, z[0]) * xp.tanh(z[2])
        h = sigmoid(xp, z[3]) * xp.tanh(c)
        return (h, c), h

    return steps(xp, (xp.zeros_like(c0), c0), len(x), step)


def delta_rule(xp, k, beta, v, q):
    def step(s, t):
        error = v[:, t] - xp.einsum("bk,bkv->bv", k[:, t], s)
        s = s + beta[:, t, None, None] * k[:, t, :, None] * error[:, None]
        return s, xp.einsum("bk,bkv->bv", q[:, t], s)

    return steps(xp, 0 * k[:, 0, :, None] * v[:, 0, None], k.shape[1], step, 1)


def heat(xp, u0, f):
    def step(u, t):
        left = xp.concatenate([0 * u[:1], u[:-1]])
        return twice((left + xp.roll(u, -1)) / 2 + f[t])

    return steps(xp, u0, len(f), step)[-1]


def viterbi(xp, move, emit):
    def step(best, t):
        return twice(xp.amax(best[:, None] + move, 0) + emit[t])

    return steps(xp, xp.zeros_like(emit[0]), len(emit), step)


def forward_algorithm(xp, move, emit):
    def step(alpha, t):
        return twice(xp.log(xp.exp(alpha[:, None] + move).sum(0)) + emit[t])

    return steps(xp, xp.zeros_like(emit[0]), len(emit), step)[-1]


def shuffled(xp, ids, x):
    return steps(xp, xp.ones_like(x[0]), len(x), lambda h, t: twice(0.5 * h[ids[t]] + x[t]))


def both_ways(xp, x):
    ahead = steps(xp, 0, len(x), lambda h, t: twice(0.5 * h + xp.exp(x[t])))
    back = steps(xp, 0, len(x), lambda h, t: twice(xp.sin(h + ahead[t])), order=-1)
    return (ahead * back * xp.exp(x)).sum(0)


EXAMPLES = {
    "gated": Example(
        "h[B, T] = a[B, T] * h[B, T - 1].pad(h0[B]) + x[B, T]",
        {"a": "bt", "x": "bt", "h0": "b"},
        gated,
    ),
    "returns": Example("g[T, B] = r[T, B] + 0.9 * g[T + 1, B].pad(0)", {"r": "tb"}, returns),
    "second_order": Example(
        "y[T] = x[T] + 0.5 * (y[T - 1] if T > 0 else 1) - 0.25 * y[T - 2].when(T >= 2, 1)",
        {"x": "t"},
        second_order,
    ),
    "rnn": Example(
        """
        h[T, B, I] = tanh(p[T, B, I] + x[T, B, I])
        p[T, B, I] +=! w[I, J] * h[T - 1, B, J].pad(0)
        y[T, B, I] = h[T, B, I]
        """,
        {"w": "kk", "x": "tbk"},
        rnn,
    ),
    "lstm": Example(
        """
        zx[T, B, G, H] +=! x[T, B, D] * w[G, H, D]
        zh[T, B, G, H] +=! h[T - 1, B, K].pad(0) * u[G, H, K]
        z[T, B, G, H] = zx[T, B, G, H] + zh[T, B, G, H]
        c[T, B, H] = sigmoid(z[T, B, 1, H]) * c[T - 1, B, H].pad(c0[B, H]) +
            sigmoid(z[T, B, 0, H]) * tanh(z[T, B, 2, H])
        h[T, B, H] = sigmoid(z[T, B, 3, H]) * tanh(c[T, B, H])
        """,
        {"x": "tbv", "w": "4kv", "u": "4kk", "c0": "bk"},
        lstm,
    ),
    "delta_rule": Example(
        """
        seen[B, T, V] +=! k[B, T, K] * s[B, T - 1, K, V].pad(0)
        s[B, T, K, V] = s[B, T - 1, K, V].pad(0) +
            beta[B, T] * k[B, T, K] * (v[B, T, V] - seen[B, T, V])
        o[B, T, V] +=! q[B, T, K] * s[B, T, K, V]
        """,
        {"k": "btk", "beta": "bt", "v": "btv", "q": "btk"},
        delta_rule,
    ),
    "heat": Example(
        """
        old[T, X] = u[T - 1, X].pad(u0[X])
        u[T, X] = (old[T, X - 1].pad(0) + old[T, (X + 1) % X.val()]) / 2 + f[T, X]
        last[X] = u[f.shape[0] - 1, X]
        """,
        {"u0": "k", "f": "tk"},
        heat,
    ),
    "viterbi": Example(
        "best[T, J] >=! best[T - 1, I].pad(0) + move[I, J] + emit[T, J]",
        {"move": "kk", "emit": "tk"},
        viterbi,
    ),
    "forward_algorithm": Example(
        """
        s[T, I, J] = alpha[T - 1, I].pad(0) + move[I, J]
        top[T, J] >=! s[T, I, J]
        total[T, J] +=! exp(s[T, I, J] - top[T, J])
        alpha[T, J] = log(total[T, J]) + top[T, J] + emit[T, J]
        end[J] = alpha[emit.shape[0] - 1, J]
        """,
        {"move": "kk", "emit": "tk"},
        forward_algorithm,
    ),
    "shuffled": Example(
        "h[T, I] = 0.5 * h[T - 1, ids[T, I]].pad(1) + x[T, I]", {"ids": "tk", "x": "tk"}, shuffled
    ),
    "both_ways": Example(
        """
        e[T, B] = exp(x[T, B])
        ahead[T, B] = 0.5 * ahead[T - 1, B].pad(0) + e[T, B]
        back[T, B] = sin(back[T + 1, B].pad(0) + ahead[T, B])
        y[B] +=! ahead[T, B] * back[T, B] * e[T, B]
        """,
        {"x": "tb"},
        both_ways,
    ),
}


def looped(example, arguments):
    wide = {n: a.astype(np.float64) if a.dtype.kind != "i" else a for n, a in arguments.items()}
    return example.loop(np, **wide)
