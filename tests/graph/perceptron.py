"""Builds a two-layer perceptron as a graph, where PyTorch cannot be imported.

Takes a folder and targets. Saves the input, NumPy's result and each target's result there, and
exports the CPU's plan.
"""

import sys
from pathlib import Path

sys.modules.update(torch=None, sympy=None)

import numpy as np  # noqa: E402

from einsmith.api.plan_function import PlanCallable  # noqa: E402
from einsmith.export.folder import export_plan  # noqa: E402
from einsmith.graph.builder import GraphBuilder  # noqa: E402
from einsmith.graph.compile import compile_graph  # noqa: E402
from einsmith.ir.dtypes import FLOAT32  # noqa: E402
from einsmith.kernel_cache.context import BuildContext  # noqa: E402


def main(folder, targets):
    random = np.random.default_rng(0)
    shapes = (9, 37), (300, 37), (300,), (11, 300), (11,)
    x, w1, b1, w2, b2 = (random.standard_normal(shape, np.float32) for shape in shapes)
    expected = np.maximum(x.astype(np.float64) @ w1.T + b1, 0) @ w2.T + b2

    builder = GraphBuilder()

    def linear(value, weight, bias):
        transposed = builder.constant(weight).permuted([1, 0])
        return builder.call("addmm", builder.constant(bias), value, transposed)

    hidden = builder.call("relu", linear(builder.input(FLOAT32, x.shape), w1, b1))
    graph = builder.finish(linear(hidden, w2, b2))

    results = {}
    for target in targets:
        context = BuildContext.on(target)
        plan = compile_graph(graph, context)
        (results[target],) = PlanCallable(plan, target)(x)
        if target == "cpu":
            export_plan(folder / "made", plan, context.device, "mlp", "a perceptron")
    np.savez(folder / "results.npz", x=x, expected=expected, **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
