"""TF32 rounds its operands to nearest, on each path by which they reach the matrix unit."""

import json

import numpy as np
import pytest

import einsmith as es
from einsmith.runtime.codec import dump_artifact, load_artifact

PRODUCT = "c[M, N] +=! a[M, K] * b[N, K]"
WINDOW = "c[B, F, P] +=! a[B, C, P + R - 1].pad(0) * b[F, C, R] where P in 96"
SCORES = "s[M, J] +=! a[M, K] * b[J, K]; c[M, N] +=! max(s[M, J], 0) * b[J, N]"
PROGRAMS = {
    "boxes": (PRODUCT, (128, 256), (64, 256), lambda a, b: a @ b.T),
    "odd rows": (PRODUCT, (70, 255), (50, 255), lambda a, b: a @ b.T),
    "transposed": ("c[M, N] +=! a[K, M] * b[K, N]", (256, 64), (256, 64), lambda a, b: a.T @ b),
    "computed": (
        "c[M, N] +=! sqrt(a[M, K]) * b[N, K]",
        (64, 256),
        (64, 256),
        lambda a, b: np.sqrt(a) @ b.T,
    ),
    "window": (
        WINDOW,
        (4, 64, 96),
        (64, 64, 3),
        lambda a, b: sum(
            b[..., r] @ np.pad(a, [(0, 0), (0, 0), (1, 1)])[..., r : r + 96] for r in range(3)
        ),
    ),
    "chain": (SCORES, (256, 64), (256, 64), lambda a, b: a @ b.T @ b),
}


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_positive_terms_sum_without_bias(target, name):
    """Truncation would make each product 7e-4 too small."""
    text, *shapes, exact = PROGRAMS[name]
    a, b = (np.random.default_rng(len(s)).uniform(1, 2, s).astype(np.float32) for s in shapes)
    for providers in (None, "triton") if target.is_gpu else (None,):
        got = target.call(target.op(text, precision="tf32", providers=providers), a, b)
        error = got / exact(a.astype(float), b.astype(float)) - 1
        assert abs(error.mean()) < 3e-5 and np.abs(error).max() < 3e-4


def test_infinities_and_nans_survive_the_rounding(target):
    a, b = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)
    a[0, 3], a[1, 5] = np.inf, -np.inf
    a.view(np.uint32)[2:4, 7] = 0x7FFFFFFF, 0xFFFFFFFF  # a carry would make these zeros
    for rows in (a, np.asfortranarray(a)):
        got = target.call(target.op(PRODUCT, precision="tf32"), rows, b)
        np.testing.assert_array_equal(got[:5, 0], [np.inf, -np.inf, np.nan, np.nan, 64])


@pytest.mark.parametrize("providers", ["native", "triton"])
def test_only_operands_are_rounded_by_their_descriptors(providers, tmp_path):
    text = "p[M, N] +=! a[M, K] * b[N, K]; y[M, N] = p[M, N] + skip[M, N]"
    op = es.op(text, target="cuda:sm_90", precision="tf32", providers=providers)
    specs = [es.Spec("float32", (2048, 2048))] * 3
    manifest, blobs = dump_artifact(op._variant(*specs).artifact)
    ((source, binary),) = load_artifact(json.loads(json.dumps(manifest)), blobs.get).kernels
    descriptors = [each for each in source.arguments if hasattr(each, "block")]
    kinds = [each["element_type"] for each in binary.facts["maps"]]
    assert {each.tensor.name for each in descriptors if each.to_tf32} == {"a", "b"}
    assert [kind == 11 for kind in kinds] == [each.to_tf32 for each in descriptors]


def test_a_transposed_convolution_is_planned_as_a_narrow_one_is():
    text = (
        "y[N, F, P] +=! x[N, C, (P + 1 - R) // 2].pad(0).when((P + 1 - R) % 2 == 0, 0) * w[C, F, R]"
        " where P in 128"
    )

    def extents(dtype, **options):
        specs = es.Spec(dtype, (8, 32, 64)), es.Spec(dtype, (32, 48, 4))
        compiler = es.op(text, target="cuda:sm_90", **options)._variant(*specs).compiler
        return [axis.extent for axis in compiler.plan("full").groups[0].axes]

    assert extents("float32", precision="tf32") == extents("bfloat16") != extents("float32")
