"""The ck provider, with a made-up `ck4inductor` and a compiler that gives plain loops.

`python -m scripts.check_ck` builds real instances.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einsmith as es
from einsmith.providers.ck import instances
from einsmith.tune.search import Search

random = np.random.default_rng(0)
PRODUCT = "c[M, N] +=! a[M, K] * b[N, K]"

LISTS = """
from types import SimpleNamespace

def instance(m, n, padding="MNKPadding", width=8, b="Col", dtype="F16", pipeline="v1", **more):
    fields = {"a_layout": "Row", "b_layout": b, "ds_layouts": (), "c_layout": "Row"}
    fields |= {f"{part}_element_dtype": dtype for part in "abce"} | {"acc_dtype": "F32"}
    fields |= {"gemm_specialization": f"GemmSpecialization::{padding}", "order": (1, 0, 2)}
    fields |= {"m_per_block": m, "n_per_block": n, "k_per_block": 32, "a_compute_dtype": None}
    fields |= {f"{part}_block_transfer_src_scalar_per_vector": width for part in "ab"}
    fields |= {"c_scalar_per_vector_n_per_block": width}
    fields |= {"block_gemm_pipeline_version": f"BlockGemmPipelineVersion::{pipeline}"}
    return SimpleNamespace(**fields | more)

def gen_ops_preselected():
    return [instance(224, 256)]

def gen_ops_library():
    return [
        instance(16, 16, width=1), instance(32, 32, "Default"), instance(48, 48, pipeline="v3"),
        instance(64, 64, b="Row", width=1), instance(80, 80, dtype="BF16"),
        instance(96, 96, scheduler="BlkGemmPipeSched"),
    ]

def gen_conv_ops_library():
    return [
        instance(16, 16, width=4, b="GKYXC", a_layout=a, e_layout=e)
        for a, e in [("NHWGC", "NHWGK"), ("NGCHW", "NGKHW")]
    ]
"""

LOOPS = """
#include <stdint.h>
const char *es_call(_Float16 *const *t, const int64_t *s, void *stream) {
  const int64_t *a = s, *b = s + 4, *c = s + 8;
  if (c[0] == 13) return "unlucky";
  for (int m = 0; m < c[0]; m++)
    for (int n = 0; n < c[1]; n++) {
      float sum = 0;
      for (int k = 0; k < a[1]; k++) sum += t[0][m * a[2] + k * a[3]] * t[1][k * b[2] + n * b[3]];
      t[2][m * c[2] + n * c[3]] = sum;
    }
  return 0;
}
"""


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """The file that gains a line with each build."""
    files = {"ck4inductor/__init__.py": "", "ck4inductor/include/ck/ck.hpp": "", "loops.c": LOOPS}
    for package in ("universal_gemm", "batched_universal_gemm", "grouped_conv_fwd"):
        files[f"ck4inductor/{package}/gen_instances.py"] = LISTS
    files["llvm/bin/clang"] = (
        f'#!/bin/sh\necho >>"{tmp_path}/builds"\ncc -shared -fPIC "{tmp_path}/loops.c" -o kernel.so'
    )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    yield tmp_path / "builds"
    instances._listed.cache_clear()
    for name in [name for name in sys.modules if name.startswith("ck4inductor")]:
        del sys.modules[name]


def variant(text, *shapes, dtype="float16", **options):
    options = {"target": "rocm:gfx942", "providers": "ck"} | options
    return es.op(text, **options)._variant(*(es.Spec(dtype, shape) for shape in shapes))


def offered(*arguments, **options):
    configs = variant(*arguments, **options).provider_set["ck"].configs()
    return [config.instances[0].rpartition("_v")[0] for config in configs]


@pytest.mark.parametrize(
    ("text", "shapes", "options", "sides"),
    [
        (PRODUCT, [(64, 96), (64, 96)], {}, {16, 32, 48, 224}),
        (PRODUCT, [(64, 64), (64, 64)], {}, {16, 32, 224}),
        (PRODUCT, [(64, 96), (64, 96)], {"dynamic": {"a": [0]}}, {16, 48, 224}),
        (PRODUCT, [(64, 97), (64, 97)], {}, {16}),
        (PRODUCT, [(64, 96), (64, 96)], {"dtype": "bfloat16"}, {80}),
        ("c[M, N] +=! a[M, K] * b[K, N]", [(64, 96), (96, 64)], {}, {64}),
    ],
)
def test_instances_are_filtered(monkeypatch, text, shapes, options, sides):
    monkeypatch.setenv("EINSMITH_CK_INSTANCES", "100")
    names = [name for name in offered(text, *shapes, **options) if name.startswith("gemm")]
    assert {int(name[5:].partition("x")[0]) for name in names} == sides


def test_a_tuning_is_offered_the_preselected_first_and_no_more_than_the_cap(monkeypatch):
    monkeypatch.setenv("EINSMITH_CK_INSTANCES", "3")
    shapes = (640, 512), (640, 512)
    names = offered(PRODUCT, *shapes)
    assert names[0] == "gemm_224x256x32" and [name[:4] for name in names[1:]] == ["gemm", "tile"]
    provider_set = variant(PRODUCT, *shapes, providers=["native", "ck"]).provider_set
    search = Search(provider_set, [], is_short=False)
    tried = [*search.initial, *(search.propose(0) for _ in range(5))]
    assert [provider_set.provider_of(config) for config in tried[:5]] == [
        "native",
        *["ck"] * 3,
        "native",
    ]


def test_one_binary_serves_every_size_between_our_own_kernels(mock, builds, tmp_path):
    text = "c[M, N] +=! (a[M, K] - 1) * b[N, K]; y[M, N] = max(c[M, N] + bias[N], 0)"
    op = es.op(text, target="rocm", providers="ck", dynamic={"a": [0]})
    for rows, columns in [(20, 16), (7, 16), (9, 24)]:
        shapes = (rows, 40), (columns, 40), (columns,)
        a, b, bias = (random.integers(-3, 4, shape).astype(np.float16) for shape in shapes)
        assert_array_equal(op(a, b, bias), np.maximum((a.astype(int) - 1) @ b.T + bias, 0))
    assert builds.read_text() == "\n"
    assert "vendor library: ck gemm_224x256x32" in op.explain(a, b, bias)
    with pytest.raises(es.TargetError, match="unlucky"):
        op(np.ones((13, 40), np.float16), b, bias)
    with pytest.raises(es.TargetError, match="vendor's library"):
        op.export(tmp_path / "out", a, b, bias)


@pytest.mark.parametrize(
    ("text", "shapes", "sizes", "layout"),
    [
        (
            "y[N, H, W, F] +=! x[N, 2 * H + R - 1, W + 3 * S, C].pad(0) * w[F, R, S, C]"
            " where H in 4, W in 6",
            [(2, 8, 9, 12), (16, 3, 2, 12)],
            [(2, 12, 8, 9), (16, 12, 3, 2), (2, 16, 4, 6)],
            "NHWGC, GKYXC",
        ),
        (
            "y[N, F, H, W] +=! x[N, C, 2 * H + R - 1, W + 3 * S].pad(0) * w[F, C, R, S]"
            " where H in 4, W in 6",
            [(2, 12, 8, 9), (16, 12, 3, 2)],
            [(2, 12, 8, 9), (16, 12, 3, 2), (2, 16, 4, 6), (1728 + 1152 + 768 + 256,)],
            "NGCHW, GKCYX",
        ),
    ],
)
def test_a_convolution_passes_its_sizes_and_holds_its_window(text, shapes, sizes, layout):
    (source,) = variant(text, *shapes).plan[1].launches
    assert [view.shape for view in source.arguments] == sizes
    assert "{{2, 1}, {1, 3}, {1, 0}}" in source.text and layout in source.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "rocm:gfx1100"}, "for AMD Instinct GPUs, not for AMD Radeon"),
        ({"dtype": "float64"}, "CK has no instance for float64"),
        ({"dtype": "float32"}, "no instance fits a gemm of F32, Row Col Row, 64 by 64 by 64"),
        ({"config": '{"version": 1, "provider": "ck", "instances": ["x>"]}'}, "no instance named"),
        ({"config": '{"version": 1, "provider": "ck", "instances": 3}'}, "has the form"),
    ],
)
def test_a_refusal_says_why(options, message):
    with pytest.raises(es.Error, match=message):
        _ = variant(PRODUCT, (64, 64), (64, 64), **options).plan


def test_without_the_package_it_says_what_to_install(builds):
    (builds.parent / "ck4inductor" / "include" / "ck" / "ck.hpp").unlink()
    with pytest.raises(es.TargetError, match="ck: it needs ck4inductor"):
        _ = variant(PRODUCT, (64, 64), (64, 64)).plan
