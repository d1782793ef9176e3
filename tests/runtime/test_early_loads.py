"""A launch may load early only what no kernel that is still running can write."""

from dataclasses import replace

import pytest

import einsmith as es
from einsmith.codegen.source import DRAINS, SETTLED, Settled
from einsmith.runtime.codec import dump_artifact, load_artifact
from einsmith.runtime.early_loads import overlap_flags
from einsmith.runtime.launch_plan import LaunchPlanBuilder
from tests.runtime.plans import artifact

VECTOR, MATRIX = es.Spec("bfloat16", (2048,)), es.Spec("bfloat16", (2048, 2048))


@pytest.fixture(scope="module")
def product():
    return artifact("cuda:sm_90", "y[N] +=! w[N, K] * x[K]", MATRIX, VECTOR, providers="native")


def test_the_argument_names_the_weights_and_is_stored(product):
    manifest, blobs = dump_artifact(product)
    ((source, _),) = load_artifact(manifest, blobs.__getitem__).kernels
    assert Settled(("w",)) in source.arguments


@pytest.mark.parametrize("last", ["an input", "a temporary", "an input that is written"])
def test_only_later_launches_with_unwritten_weights_are_settled(product, last):
    (w, x), builder = product.inputs, LaunchPlanBuilder()
    fixed, vector = builder.input(w), builder.input(x)
    other = builder.temporary(w) if last == "a temporary" else builder.input(w)
    results = [builder.temporary(product.outputs[0]) for _ in range(3)]
    for weights, read, written in zip((fixed, fixed, other), (vector, *results), results):  # noqa: B905
        builder.launch(product, [weights, read, written])
    if last == "an input that is written":
        builder.launch(product, [fixed, vector, other])
    found = [SETTLED in flags for flags in overlap_flags(builder.finish())]
    assert found[:3] == [False, True, last == "an input"]


def test_the_first_one_after_much_shared_memory_waits_for_an_idle_device(product):
    ((source, binary),) = product.kernels
    large = replace(source, arguments=()), replace(binary, facts={"shared": 200_000})
    builder = LaunchPlanBuilder()
    buffers = [builder.input(each) for each in product.arguments]
    for each in (product, replace(product, kernels=(large,)), product, product):
        builder.launch(each, buffers)
    found = [DRAINS in flags for flags in overlap_flags(builder.finish())]
    assert found == [False, False, True, False]
