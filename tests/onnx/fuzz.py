"""Single nodes with random shapes, types and attributes, against ONNX Runtime.

    python -m tests.onnx.fuzz 0 1000 [--target cpu] [--only conv]

Half of the seeds make a model with run-time sizes, and call it at two sets of them.
"""

import argparse
import sys
from random import Random

import numpy as np
from onnx import helper

import einsmith as es
from tests.onnx.models import assembled, assert_alike, port, reference
from tests.onnx.nodes import WRITERS, Draws, Given


def compare(seed, writer, target="cpu"):
    """False where ONNX Runtime refuses the node, so that there is nothing to compare with."""
    is_dynamic = Random(seed).random() < 0.5
    first, *others = (writer(Draws(seed, turn)) for turn in range(1 + is_dynamic))
    names = [f"x{at}" * (x is not None) for at, x in enumerate(first.inputs)]
    inputs, constants = [], {}
    for at, (name, x) in enumerate(zip(names, first.inputs, strict=True)):
        if isinstance(x, Given):
            sizes = zip(*(each.inputs[at].values.shape for each in (first, *others)), strict=True)
            inputs.append(
                port(name, x.values, [n if {*rest} <= {n} else None for n, *rest in sizes])
            )
        elif name:
            constants[name] = np.asarray(x)
    outputs = [f"y{at}" for at in range(first.outputs)]
    node = helper.make_node(first.op, names, outputs, **first.attributes)
    proto, model = assembled([node], inputs, outputs, first.opset, constants), None
    for call in (first, *others):
        pairs = zip(names, call.inputs, strict=True)
        feeds = {name: x.values for name, x in pairs if isinstance(x, Given)}
        try:
            expected = reference(proto, feeds)
        except Exception:
            continue
        model = model or es.model(proto, target=target, dynamic=is_dynamic)
        try:
            assert_alike(model(**feeds), expected, first.levels)
        except Exception as error:
            error.add_note(str(call))
            raise
    return model is not None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--only", nargs="*", choices=WRITERS, default=[*WRITERS])
    options, compared, wrong = parser.parse_args(), 0, 0
    for seed in range(options.start, options.stop):
        name = options.only[seed % len(options.only)]
        try:
            compared += compare(seed, WRITERS[name], options.target)
        except Exception as error:
            wrong += 1
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            print(seed, name, *getattr(error, "__notes__", ()), cause, flush=True)
    print(f"{compared} right, {wrong} wrong")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
