"""Linear attention as users write it."""

import numpy as np

_UPDATE = "k[B, T, H, K] * v[B, T, H, V]"
_OLD = "s[B, T - 1, H, K, V].pad(0)"
_READ = "o[B, T, H, V] +=! q[B, T, H, K] * s[B, T, H, K, V]"


def gated(gate, old=_OLD, read=_READ):
    return f"s[B, T, H, K, V] = {gate} * {old} + {_UPDATE}\n{read}"


LAST = "last[B, H, K, V] = s[B, k.shape[1] - 1, H, K, V]"
PROGRAMS = {
    "ungated": f"s[B, T, H, K, V] = {_OLD} + {_UPDATE}\n{_READ}",
    "exp": gated("exp(g[B, T, H])", read=f"{_READ} * 0.25"),
    "sigmoid": gated("sigmoid(g[B, T, H] + 3)"),
    "plain": gated("a[B, T, H]"),
    "constant": gated("decay[H]"),
    "before": gated("a[B, T, H]", read=f"o[B, T, H, V] +=! {_OLD} * q[B, T, H, K]"),
    "reversed": gated("exp(g[B, T, H])", "s[B, T + 1, H, K, V].pad(s0[B, H, K, V])"),
    "carried": gated("a[B, T, H]", "s[B, T - 1, H, K, V].pad(s0[B, H, K, V])", f"{_READ}\n{LAST}"),
    "only_last": gated("exp(g[B, T, H])", read=LAST),
    "reset": gated("exp(g[B, T, H])", f"{_OLD}.when(starts[B, T] == 0, 0)"),
    "grouped": gated(
        "a[B, T, H]", read="o[B, T, H, G, V] +=! qs[B, T, H, G, K] * s[B, T, H, K, V]"
    ),
    "decayed_update": f"s[B, T, H, K, V] = a[B, T, H] * ({_OLD} - {_UPDATE} / 2)\n{_READ}",
    "two_updates": f"""
        s[B, T, H, K, V] = a[B, T, H] * {_OLD} + {_UPDATE} + q[B, T, H, K] * x[B, T, H, V]
        {_READ}
    """,
    "statements": """
        gate[H, T, B] = exp(g[B, T, H])
        outer[V, T, K, B, H] = v[B, T, H, V] * k[B, T, H, K]
        old[H, V, K, B, T] = s[V, H, K, B, T - 1].pad(s0[B, H, K, V])
        s[V, H, K, B, T] = outer[V, T, K, B, H] + old[H, V, K, B, T] * gate[H, T, B]
        terms[B, T, H, K, V] = s[V, H, K, B, T] * q[B, T, H, K]
        o[H, V, B, T] +=! terms[B, T, H, K, V]
    """,
    "normalised": """
        fk[B, T, H, K] = exp(k[B, T, H, K])
        fq[B, T, H, K] = exp(q[B, T, H, K])
        s[B, T, H, K, V] = s[B, T - 1, H, K, V].pad(0) + fk[B, T, H, K] * v[B, T, H, V]
        z[B, T, H, K] = z[B, T - 1, H, K].pad(0) + fk[B, T, H, K]
        top[B, T, H, V] +=! fq[B, T, H, K] * s[B, T, H, K, V]
        bottom[B, T, H] +=! fq[B, T, H, K] * z[B, T, H, K]
        o[B, T, H, V] = top[B, T, H, V] / bottom[B, T, H]
    """,
    "shared_features": """
        s[B, T, H, P, N] = a[B, T, H] * s[B, T - 1, H, P, N].pad(0) +
            x[B, T, H, P] * silu(b[B, T, N])
        o[B, T, H, P] +=! silu(c[B, T, N]) * s[B, T, H, P, N]
    """,
    "mamba2": """
        s[B, T, H, P, N] = exp(-dt[B, T, H] * decay[H]) * s[B, T - 1, H, P, N].pad(0) +
            dt[B, T, H] * x[B, T, H, P] * b[B, T, N]
        z[B, T, H, P] +=! c[B, T, N] * s[B, T, H, P, N]
        o[B, T, H, P] = z[B, T, H, P] + skip[H] * x[B, T, H, P]
    """,
}


def outputs(text):
    return [name for name in ("o", "last") if f"{name}[" in text.replace(f"z{name}[", "")]


def arguments(names, random, dtype="float32", b=2, t=150, h=3, k=24, v=20):
    def normal(*shape):
        return random.standard_normal(shape) * 0.5

    makers = {
        **dict.fromkeys("qk", lambda: normal(b, t, h, k)),
        **dict.fromkeys("vx", lambda: normal(b, t, h, v)),
        **dict.fromkeys("bc", lambda: normal(b, t, k)),
        **dict.fromkeys(("decay", "skip"), lambda: random.uniform(0.9, 1, h)),
        "qs": lambda: normal(b, t, h, 2, k),
        "s0": lambda: normal(b, h, k, v),
        "g": lambda: -random.exponential(0.05, (b, t, h)),
        "dt": lambda: random.exponential(0.05, (b, t, h)),
        "a": lambda: random.choice([0, -1, 1.05, 0.9], (b, t, h), p=[0.01, 0.1, 0.45, 0.44]),
    }
    made = {name: makers[name]().astype(dtype) for name in names if name in makers}
    if "starts" in names:
        made["starts"] = (random.random((b, t)) < 0.02).astype(np.int32)
    return made
