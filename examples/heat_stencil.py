"""Heat spreading over a plate whose edges are held cold, with two arrays taking turns."""

import numpy as np

import einsmith as es

step = es.op("""
    new[Y, X] = u[Y, X] + rate * (u[Y - 1, X].pad(0) + u[Y + 1, X].pad(0)
                                  + u[Y, X - 1].pad(0) + u[Y, X + 1].pad(0) - 4 * u[Y, X])
""")

plate = np.random.default_rng(0).random((200, 300))
expected, spare = plate.copy(), np.empty_like(plate)
for _ in range(100):
    plate, spare = step(plate, 0.2, out=spare), plate
    edged = np.pad(expected, 1)
    around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
    expected += 0.2 * (around - 4 * expected)

np.testing.assert_allclose(plate, expected, rtol=1e-10)
print(f"mean temperature after 100 steps: {plate.mean():.4f}")
