"""Runs the `onnx` package's node cases through `einsmith.onnx.backend`.

    python -m tests.onnx.node_cases --jobs 4 [PATTERN]

A case passes, is refused by name, or is wrong. The last includes any other exception.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.runner import Runner

import einsmith as es
from einsmith.onnx import backend

_NAMES_A_LACK = re.compile(r"is not supported")


@cache
def cases():
    """By name: the model, its pairs of inputs and outputs, and the tolerances."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        found = loader.load_model_tests(kind="node")
        if found and found[0].model is None:  # older releases keep them in files
            from onnx.backend.test.case.node import collect_testcases

            found = collect_testcases(None)
    return {each.name: (each.model, each.data_sets, each.rtol, each.atol) for each in found}


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(model, data_sets, rtol, atol, **options):
    """A kind, and what explains it."""
    try:
        prepared = backend.prepare(model, **options)
        for inputs, expected in data_sets:
            results = prepared.run([*map(_array, inputs)])
            wanted = [x if isinstance(x, list) else np.asarray(_array(x)) for x in expected]
            Runner.assert_similar_outputs(wanted, results, rtol, atol)
    except es.ProgramError as error:
        return "refused" if _NAMES_A_LACK.search(str(error)) else "wrong", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def _run(target, name):
    return name, *outcome(*cases()[name], target=target)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    names, counts = [name for name in cases() if re.search(options.pattern, name)], Counter()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for name, kind, detail in pool.imap(partial(_run, options.target), names):
            counts[kind] += 1
            if kind != "passed":
                print(f"{kind} {name}: {' '.join(detail.split())[:300]}", flush=True)
    shares = (
        f"{counts[k]} {k} ({counts[k] / len(names):.1%})" for k in ("passed", "refused", "wrong")
    )
    print(f"onnx {onnx.__version__}, {len(names)} cases: {', '.join(shares)}")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
