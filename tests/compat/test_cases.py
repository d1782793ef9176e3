"""Programs as NNFusion, Welder and AutoRT users write them, against NumPy's results."""

import json
from pathlib import Path

import numpy as np
import pytest

import einsmith as es
from einsmith.reference.evaluator import evaluate

FILE = Path(__file__).parents[3] / "shared" / "cases" / "antares_programs.jsonl"
CASES = [json.loads(line) for line in FILE.read_text().splitlines()] if FILE.exists() else []

pytestmark = pytest.mark.skipif(not CASES, reason="needs ../shared")


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_values_types_and_shapes(case):
    with np.load(FILE.with_suffix(".npz")) as arrays:
        arguments = {name: arrays[f"{case['name']}/{name}"] for name in case["inputs"]}
        expected = arrays[f"{case['name']}/expected"]
    declared = case["inputs"] if case["dialect"] == "autort" else None
    op = es.op(case["ir"] + case.get("suffix", ""), dialect=case["dialect"], inputs=declared)
    assert list(op.inputs) == (declared or sorted(case["inputs"]))
    program = op._variant(arguments).program
    reference = evaluate(program, arguments)[program.outputs[-1].name]
    result = op(arguments)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if "inplace" in case:
        assert result is arguments[case["inplace"]]
    roundings = 8 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
    roundings = min(roundings, 2e-3)
    for found in (result, reference):
        np.testing.assert_allclose(found, expected, 0, roundings * np.abs(expected).max())
