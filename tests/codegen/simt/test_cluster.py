"""Long rows in a cluster of blocks: on a GPU, and on the CPU with the cluster as one block."""

import json
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import special

import einsmith as es
from einsmith.backends.registry import backend_named
from einsmith.codegen.simt.cluster import emit
from einsmith.codegen.simt.cluster.emitter import CLUSTER
from tests.codegen.simt import shim
from tests.conftest import Target

random = np.random.default_rng(0)

SOFTMAX = """
    top[I] >=! x[I, J]
    total[I] +=! exp(x[I, J] - top[I])
    y[I, J] = exp(x[I, J] - top[I]) / total[I]
"""
STANDARDISED = """
    mean[I] +=! x[I, J] / x.shape[1]
    variance[I] +=! (x[I, J] - mean[I]) ** 2 / x.shape[1]
    y[I, J] = (x[I, J] - mean[I]) * rsqrt(variance[I] + 1)
"""
ARGMAX = "y[I] argmax=! x[I, J]"
EXACT = {
    SOFTMAX: lambda x: special.softmax(x, 1),
    STANDARDISED: lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1),
    ARGMAX: lambda x: x.argmax(1),
}
_EMULATED = {
    "es_expect": "*barrier = bytes * CLUSTER;",
    "es_open": "shim_barrier();",
    "es_send": "*slot = word, *barrier -= 4;",
    # A wrong count of bytes would hang a GPU. Here the threads part ways, which is a fault.
    "es_receive": "shim_barrier();\nif (*barrier && shim_thread) shim_barrier();",
}


def _as_one_block(kernel, device):
    source, size = emit.emit(kernel, device), kernel.schedule.cluster
    block = f"(shim_block * {size} + shim_thread / {source.warps * device.warp})"
    text = source.text.replace("blockIdx.x", block).replace(f"__cluster_dims__({size})", "")
    text = f"#define CLUSTER {size}\n{text}"
    return replace(source, text=text, warps=source.warps * size, blocks=source.blocks // size)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def clustered(request, on_cpu, monkeypatch):
    if request.param == "gpu":
        if torch.cuda.get_device_capability()[0] not in (9, 10):
            pytest.skip("the GPU has no clusters")
        yield Target("cuda")
        return
    name, backend = on_cpu(shim.TARGETS[0]), backend_named("cuda")
    emitters = [*backend.families(None), replace(CLUSTER, emit=_as_one_block)]
    bodies = {key: (head, _EMULATED.get(key, "")) for key, (head, _) in emit.DEFINITIONS.items()}
    with monkeypatch.context() as patch:
        patch.setattr(backend, "families", lambda device: emitters)
        patch.setattr(emit, "DEFINITIONS", bodies)
        yield Target(name)


def config(**fields):
    kernel = {"skeleton": "reduce", "depth": [0], "emitter": "cluster", "overlap": True} | fields
    return json.dumps({"version": 1, "fusion": "full", "kernels": [kernel]})


def hard_rows(length, dtype):
    x = random.normal(size=(6, length)) * 3
    x[1] = 2
    x[2] += 100
    x[3, : length // 2] = -math.inf
    x[4, [length // 3, -1]] = math.nan
    x[5, -1] = 20
    return x.astype(dtype)


@pytest.mark.mostly_slow(3)
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("text", "dtype", "length", "cluster", "warps", "k", "tolerance"),
    [
        (SOFTMAX, ml_dtypes.bfloat16, 12000, 4, 4, 12288, 2**-7),
        (SOFTMAX, np.float64, 9001, 8, 2, 12288, 1e-12),
        (SOFTMAX, np.float32, 9000, 2, 1, 2048, 2e-5),  # a tile that is shorter than the row
        (STANDARDISED, np.float32, 10000, 2, 4, 10240, 2e-5),
        (ARGMAX, np.float16, 16384, 8, 4, 16384, 0),
    ],
    ids=["softmax", "float64", "looped", "norm", "argmax"],
)
def test_a_cluster_is_right(clustered, text, dtype, length, cluster, warps, k, tolerance):
    x = hard_rows(length, dtype)
    op = clustered.op(text, config=config(cluster=cluster, warps=warps, k=k))
    found, exact = clustered.call(op, x).astype(float), EXACT[text](x.astype(float))
    np.testing.assert_allclose(found, exact, tolerance, tolerance * (text is STANDARDISED))


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_a_share_that_is_no_multiple_of_the_widest_vector_covers_the_row(clustered, dtype):
    """Sixteen bytes of the result are 16 elements, and each thread has 40."""
    x = random.integers(-100, 100, (3, 10000)).astype(dtype)
    text = "top[I] >=! x[I, J]\ny[I, J] = (x[I, J] > top[I] - 50).cast('int8') + 1"
    found = clustered.call(clustered.op(text, config=config(cluster=2, warps=4, k=10240)), x)
    np.testing.assert_array_equal(found, (x.max(1)[:, None].astype(int) - x < 50) + 1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("text", EXACT, ids=["softmax", "norm", "argmax"])
@pytest.mark.parametrize("length", [50257, 128256, 262144])
def test_the_default_is_right_for_a_vocabulary(text, length):
    x = hard_rows(length, np.float32)
    found, exact = Target("cuda").call(text, x), EXACT[text](x.astype(float))
    np.testing.assert_allclose(found, exact, 2e-5, 2e-5 * (text is STANDARDISED))


@pytest.mark.parametrize("text", EXACT, ids=["softmax", "norm", "argmax"])
def test_a_few_long_rows_are_one_launch_that_holds_them(text):
    compiler = es.op(text, target="cuda:sm_90")._variant(es.Spec("bfloat16", (2, 151936))).compiler
    (schedule,) = compiler.default().schedules
    assert schedule.emitter == "cluster" and 151936 <= schedule.k < 2**18


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"cluster": 3, "k": 12288}, "a cluster has one of"),
        ({"cluster": 2, "k": 10000}, "each thread of a cluster takes"),
        ({"cluster": 2, "k": 10240, "rows": [0], "m": 2}, "one whole row"),
    ],
)
def test_a_bad_config_is_refused(fields, words):
    op = es.op(SOFTMAX, target="cuda:sm_90", config=config(**fields))
    with pytest.raises(es.ProgramError, match=words):
        op.source(es.Spec("float32", (4, 10000)))
