"""Launch plans of several artifacts, each with what NumPy makes of the same inputs."""

import numpy as np

import einsmith as es
from einsmith.ir.dtypes import FLOAT32, INT32
from einsmith.ir.expr import Param, Tensor
from einsmith.runtime.launch_plan import BufferRef, LaunchPlanBuilder

LAYER = "p[M, N] +=! x[M, K] * w[K, N]; y[M, N] = max(p[M, N] + b[N], floor)"
ROWS, WIDTH = 6, 16


def floats(name, *shape):
    return Tensor.dense(name, FLOAT32, shape)


def whole(*shape):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def artifact(target, text, *arguments, **options):
    return es.op(text, target=target, **options)._variant(*arguments).artifact


def perceptron(target):
    """Three layers of one artifact, whose rows are a run-time size. The weights are one constant.

    The first layer's floor is the plan's parameter, and the others' are fixed.
    """
    weights, bias = whole(3, WIDTH, WIDTH), whole(WIDTH)
    layer = artifact(
        target,
        LAYER,
        *(es.Spec("float32", (40, WIDTH)), weights[0], bias, 0.0),
        inputs=["x", "w", "b", "floor"],
        dynamic={"x": [0]},
    )
    builder = LaunchPlanBuilder()
    values = [
        builder.input(floats("x", ROWS, WIDTH)),
        *(builder.temporary(floats(name, ROWS, WIDTH)) for name in ("first", "second")),
        builder.output(floats("y", ROWS, WIDTH)),
    ]
    w = builder.constant(floats("w", 3, WIDTH, WIDTH), weights)
    b = builder.constant(floats("b", WIDTH), bias)
    for depth, floor in enumerate([Param("leak", FLOAT32), 0.25, -np.inf]):
        arguments = values[depth], BufferRef(w, depth * weights[0].nbytes), b, values[depth + 1]
        builder.launch(layer, arguments, [floor], {layer.symbols[0].name: ROWS})

    def expected(x, leak):
        for w, floor in zip(weights, [leak, 0.25, -np.inf], strict=True):
            x = np.maximum(x.astype(np.float64) @ w + bias, floor)
        return x

    return builder.finish(), expected


def cache_update(target):
    """Adds `rows` to the rows `at` of the second half of `cache`, and then sums all its rows."""
    half, rows, new = whole(4, WIDTH), np.zeros(2, np.int32), whole(2, WIDTH)
    text = "cache[at[I], J] +=. new[I, J]"
    scatter = artifact(target, text, half, rows, new, inputs=["cache", "at", "new"])
    total = artifact(target, "y[J] +=! x[I, J]", whole(8, WIDTH))
    builder = LaunchPlanBuilder()
    cache = builder.input(floats("cache", 8, WIDTH))
    at = builder.input(Tensor.dense("at", INT32, (2,)))
    builder.launch(
        scatter, [BufferRef(cache, half.nbytes), at, builder.input(floats("rows", 2, WIDTH))]
    )
    builder.launch(total, [cache, builder.output(floats("total", WIDTH))])
    return builder.finish()
