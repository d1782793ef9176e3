"""Attention over the last 64 positions, with soft-capped scores, as one kernel."""

import numpy as np

import einsmith as es

attend = es.op("""
    d[H, I, J] +=! q[H, I, D] * k[H, J, D]
    s[H, I, J] = (30 * tanh(d[H, I, J] / 240)).when([J <= I, I - J < 64], -inf)
    top[H, I] >=! s[H, I, J]
    e[H, I, J] = exp(s[H, I, J] - top[H, I])
    total[H, I] +=! e[H, I, J]
    o[H, I, D] +=! e[H, I, J] / total[H, I] * v[H, J, D]
""")

q, k, v = np.random.default_rng(0).standard_normal((3, 4, 512, 64), np.float32)
print(attend.explain(q, k, v))

distance = np.subtract.outer(np.arange(512), np.arange(512))
weights = np.exp(30 * np.tanh(q @ k.transpose(0, 2, 1) / 240)) * ((distance >= 0) & (distance < 64))
np.testing.assert_allclose(attend(q, k, v), weights / weights.sum(2, keepdims=True) @ v, atol=1e-4)
