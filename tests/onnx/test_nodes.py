"""Shares of the node cases and of the fuzzer's nodes, and the back end's own functions."""

from random import Random

import numpy as np
import pytest
from onnx import helper

import einsmith as es
from einsmith.onnx import backend
from tests.onnx.fuzz import compare
from tests.onnx.models import parsed
from tests.onnx.node_cases import cases, outcome
from tests.onnx.nodes import WRITERS

SHARE = 60


@pytest.mark.slow
def test_a_seeded_share_of_the_node_cases():
    found = {name: outcome(*cases()[name]) for name in Random(0).sample(sorted(cases()), SHARE)}
    assert {name: detail for name, (kind, detail) in found.items() if kind == "wrong"} == {}
    assert sum(kind == "passed" for kind, _ in found.values()) >= 0.85 * SHARE


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("name", WRITERS)
def test_random_nodes_match_onnx_runtime(name):
    seeds = iter(range(100 * len(name), 100 * len(name) + 20))
    for _ in range(2):
        assert any(compare(seed, WRITERS[name]) for seed in seeds)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITERS)
def test_random_nodes_on_a_gpu(name):
    assert any(compare(seed, WRITERS[name], "cuda") for seed in range(20))


def test_the_back_end_runs_a_node_and_a_model():
    x = np.float32([[1, -2, 3]])
    values, places = backend.run_node(helper.make_node("TopK", ["x", "k"], ["v", "i"]), [x, [2]])
    assert (values.tolist(), places.tolist()) == ([[3, 1]], [[2, 0]])
    model = parsed("g (float[1, 3] x) => (float[1, 3] y) { y = Abs(x) }")
    for inputs in (x, [x], {"x": x}):
        assert backend.run_model(model, inputs)["y"].tolist() == [[1, 2, 3]]


def test_the_back_end_says_what_it_takes():
    model = parsed("g (float[3] x) => (float[?] y) { y = Unique(x) }")
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert not backend.is_compatible(model)
    with pytest.raises(es.TargetError, match="TPU"):
        backend.prepare(model, "TPU")
