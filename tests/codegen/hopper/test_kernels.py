"""Warp-specialised kernels: built anywhere, and run where there is a Hopper GPU."""

import json
import re

import numpy as np
import pytest
import torch

import einsmith as es
from einsmith.backends.cuda.nvrtc import NvrtcBuilder
from einsmith.backends.registry import device_for
from einsmith.runtime.codec import dump_artifact, load_artifact
from tests.codegen.hopper.cases import CASES

PRODUCT = "c[M, N] +=! a[M, K] * b[K, N]"
SQUARE = es.Spec("bfloat16", (2048, 2048))
ON_THE_GPU = pytest.mark.parametrize(
    "target", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def hopper(target):
    if device_for("cuda").arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return target


@pytest.mark.sampled(5)
@pytest.mark.mostly_slow(10)
@pytest.mark.parametrize("name", CASES)
def test_each_builds_with_its_products_left_asynchronous(name):
    assert_builds_cleanly(CASES[name])


def assert_builds_cleanly(case):
    launches = case.op("cuda:sm_90")._variant(case.arrays()).plan[1].launches
    (source,) = (each for each in launches if "ES_INLINE" in each.text)
    _, log = NvrtcBuilder().compile(source, device_for("cuda:sm_90"))
    assert "serialized" not in log and "ignored" not in log
    assert re.search(r"\b0 bytes spill stores", log)


@ON_THE_GPU
@pytest.mark.parametrize("name", CASES)
def test_each_is_right_and_repeats_its_bits(hopper, name):
    assert_right_and_repeatable(hopper, CASES[name])


def assert_right_and_repeatable(hopper, case):
    op, arrays = case.op("cuda"), case.arrays()
    case.check(hopper.call(op, **arrays), arrays)
    tensors = {name: hopper.put(array) for name, array in arrays.items()}

    def bits():
        results = op(**tensors)
        results = results if isinstance(results, tuple) else (results,)
        return torch.cat([each.flatten().view(torch.uint8) for each in results])

    first = bits()
    differences = sum((bits() != first).any() for _ in range(1000))
    assert differences.item() == 0


@ON_THE_GPU
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("dynamic", [{"a": (m, k), "b": (k, n)} for m, n, k in [(8, 8, 8), (4104, 520, 1032)]]),
        ("causal dynamic", [dict.fromkeys("qkv", (h, n, 64)) for h, n in [(3, 8), (67, 392)]]),
    ],
)
def test_run_time_sizes(hopper, name, sizes):
    case = CASES[name]
    op = case.op("cuda")
    for shapes in [None, *sizes]:
        arrays = case.arrays(shapes)
        case.check(hopper.call(op, **arrays), arrays)


@pytest.mark.parametrize(
    ("target", "providers", "is_ours"),
    [
        ("cuda:sm_90", None, True),
        ("cuda:sm_90", "native", True),
        ("cuda:sm_90", "triton", False),
        ("cuda:sm_80", None, False),
        ("cuda:sm_100", None, False),
    ],
)
def test_only_hopper_gets_them(target, providers, is_ours):
    source = es.op(PRODUCT, target=target, providers=providers).source(SQUARE, SQUARE)
    assert ("setmaxnreg" in source) == is_ours
    assert ("@triton.jit" in source) != is_ours


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"m": 96}, "multiple of 64 rows"),
        ({"n": 512}, "cannot load b as boxes"),
        ({"stages": 1}, "2 to 16 stages"),
        ({"warps": 16, "m": 256}, "three warp groups"),
        ({"cluster": 2, "swizzle": 1, "m": 192, "n": 192, "warps": 12}, "neighbouring tiles"),
        ({"emitter": "volta"}, "volta emitter"),
    ],
)
def test_a_config_that_cannot_work_is_refused(change, cause):
    config = json.loads(
        es.op(PRODUCT, target="cuda:sm_90")._variant(SQUARE, SQUARE).plan[0].to_text()
    )
    config["kernels"][0] |= {"alternate": False, "warps": 4, "m": 64, "cluster": 1} | change
    with pytest.raises(es.ProgramError, match=cause):
        es.op(PRODUCT, target="cuda:sm_90", config=json.dumps(config)).source(SQUARE, SQUARE)


def test_programs_that_the_pipeline_cannot_take_get_another_emitter():
    ids, half = np.zeros(2048, np.int64), es.Spec("float16", (2048, 2048))
    gathered = es.op("c[M, N] +=! a[ids[M], K] * b[K, N]", target="cuda:sm_90")
    assert "tl.dot" in gathered.source(half, ids, half)
    scattered = es.op(
        "p[M, N] +=! a[M, K] * b[K, N]; c[ids[M], N] +=. p[M, N]", target="cuda:sm_90"
    )
    assert "atomic" in scattered.source(
        {"a": half, "b": half, "c": es.Spec("float32", (9, 2048)), "ids": ids}
    )


def test_a_box_that_skips_pixels_keeps_its_steps_when_stored_and_exported(tmp_path):
    case = CASES["strided convolution"]
    op, arrays = case.op("cuda:sm_90"), case.arrays()
    manifest, blobs = dump_artifact(op._variant(arrays).artifact)
    ((source, binary),) = load_artifact(json.loads(json.dumps(manifest)), blobs.get).kernels
    image = source.arguments[0]
    assert (image.block, image.steps) == ((4, 4, 8, 64), (1, 2, 2, 1))
    assert binary.facts["maps"][0]["box"] == [4, 8, 16, 64]
    text = "".join(each.read_text() for each in op.export(tmp_path / "op", arrays).glob("*.c"))
    assert re.search(r"\{4, 8, 16, 64\}, [^{]*\{1, 2, 2, 1\}", text)
