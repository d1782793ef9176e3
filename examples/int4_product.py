"""A product with 4-bit weights, eight to a word, which are unpacked inside the kernel."""

import numpy as np

import einsmith as es

linear = es.op("""
    w[N, K] = ((packed[N, K // 8] >> K % 8 * 4 & 15) - 8) * scale[N, K // 64] where K in x.shape[1]
    y[M, N] +=! x[M, K] * w[N, K]
""")

random = np.random.default_rng(0)
x = random.standard_normal((4, 1024), np.float32)
codes = random.integers(0, 16, (512, 1024), np.uint32)
scale = random.random((512, 1024 // 64), np.float32) / 64
packed = (
    (codes.reshape(512, -1, 8) << np.arange(0, 32, 4, dtype=np.uint32))
    .sum(2, np.uint32)
    .view(np.int32)
)

arguments = {"x": x, "packed": packed, "scale": scale}
print(linear.explain(arguments))
weights = (codes - 8.0) * scale.repeat(64, 1)
np.testing.assert_allclose(linear(arguments), x @ weights.T, atol=1e-4)
