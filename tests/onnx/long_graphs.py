"""Times the first call of long graphs, whose compile time should grow about linearly.

python -m tests.onnx.long_graphs 5000 20000 [--only chain]
"""

import argparse
import os
import tempfile
import time
from random import Random

import numpy as np
from onnx import helper

import einsmith as es
from tests.onnx.models import assembled, assert_alike, port, reference

X = np.random.default_rng(0).standard_normal((4, 16), np.float32)


class Graph:
    def __init__(self):
        self.nodes, self.results, self.stored = [], [], {}
        self.random = np.random.default_rng(0)

    def add(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, values):
        name = f"w{len(self.stored)}"
        self.stored[name] = np.asarray(values)
        return name

    def weight(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32) / 5)


def chain(g, x):
    return g.add("Relu", g.add("Add", x, g.weight(16)))


def numbers(g, x):
    """Each step has a number of its own, in a `Constant` node."""
    return g.add("Add", x, g.add("Constant", value_float=g.random.normal()))


def unlike(g, x):
    """No two stretches are equal."""
    return g.add(Random(len(g.nodes)).choice(["Tanh", "Neg", "Abs", "Sigmoid", "Relu", "Sin"]), x)


def layers(g, x):
    h = g.add("Tanh", g.add("Add", g.add("MatMul", x, g.weight(16, 16)), g.weight(16)))
    return g.add("Add", h, "x")


def reshapes(g, x):
    rows = g.add("Gather", g.add("Shape", x), g.constant([0]))
    split = g.add("Reshape", x, g.add("Concat", rows, g.constant([4, 4]), axis=0))
    return g.add("Tanh", g.add("Flatten", g.add("Transpose", split, perm=[0, 2, 1])))


def branches(g, x):
    return g.add("Max", x, g.add("Mul", "x", g.weight(16)))


def diamonds(g, x):
    return g.add("Mul", g.add("Tanh", x), g.add("Sigmoid", g.add("Add", x, "x")))


def blocks(g, x):
    """A transformer's layer."""
    h = g.add("LayerNormalization", x, g.weight(16))
    q, k, v = (g.add("MatMul", h, g.weight(16, 16)) for _ in range(3))
    shares = g.add("Softmax", g.add("MatMul", q, g.add("Transpose", k)))
    return g.add("Add", "x", g.add("Gelu", g.add("MatMul", shares, v)))


def outputs(g, x):
    """Each step's result is an output, and reads only the input."""
    g.results.append(g.add("Relu", g.add("Add", g.add("Mul", "x", g.weight(16)), g.weight(16))))
    return g.results[-1]


STEPS = {
    each.__name__: each
    for each in (chain, numbers, unlike, layers, reshapes, branches, diamonds, blocks, outputs)
}


def long_model(step, count):
    g, x = Graph(), "x"
    while len(g.nodes) < count:
        x = step(g, x)
    return assembled(g.nodes, [port("x", X, ["n", 16])], g.results or [x], initializers=g.stored)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="+", type=int)
    parser.add_argument("--only", nargs="*", choices=STEPS, default=[*STEPS])
    options = parser.parse_args()
    for name in options.only:
        for count in options.counts:
            proto = long_model(STEPS[name], count)
            with tempfile.TemporaryDirectory() as os.environ["EINSMITH_CACHE_DIR"]:
                start = time.perf_counter()
                y = es.model(proto, dynamic=True)(X)
                print(f"{name}, {count} nodes: {time.perf_counter() - start:.1f} s", flush=True)
            assert_alike(y, reference(proto, {"x": X}))


if __name__ == "__main__":
    main()
