"""Reports for a device that is not there, and what they show of fusion."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import einsmith as es
from einsmith.torch.compile import backend
from tests.torch.compile.support import assert_same, compiled, strict, titles

pytestmark = strict

HOPPER = "cuda:sm_90"


def report_of(function, *inputs, target=HOPPER):
    run, report = compiled(function, target=target)
    with torch.no_grad():
        run(*inputs)
    return report


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_report_gives_each_kernels_program_source_estimate_and_roofline():
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)).bfloat16()
    run, report = compiled(model, target=HOPPER)
    x = torch.randn(256, 512).bfloat16()
    with torch.no_grad():
        assert_same(run(x), model(x))
    assert titles(report) == [(1, "addmm, gelu"), (1, "addmm")]
    first = report.kernels[0]
    assert "erf" in first.program and "wgmma" in first.source and "wgmma" in first.explain()
    least = 2 * (256 * 512 + 512 * 1024 + 1024 + 256 * 1024) / 3.35e12
    assert least <= first.roofline < first.estimate < 100 * first.roofline
    assert report.absent == HOPPER and "For cuda:sm_90, where nothing ran" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_with_no_data_compiles_both_its_passes(dynamic):
    with torch.device("meta"):
        layer = nn.Linear(64, 64, dtype=torch.bfloat16)
        x, labels = meta(2, 4, 4096, 64), torch.zeros(2 * 4 * 4096, dtype=torch.int64)

    def loss(x, labels):
        y = layer(x) + torch.arange(64, device=x.device)
        return F.cross_entropy(F.scaled_dot_product_attention(y, y, y).flatten(0, 2), labels)

    run, report = compiled(loss, dynamic, target=HOPPER)
    run(x, labels).backward()
    assert layer.weight.grad.is_meta and (report.graphs, report.share) == (2, 1)
    assert any("attention_backward" in kernel.title for kernel in report.kernels)


def test_with_no_report_an_absent_target_is_an_error():
    run = torch.compile(lambda x: x + 1, backend=backend, options={"target": "rocm:gfx942"})
    with pytest.raises(Exception, match="name an architecture and pass a report"):
        run(torch.ones(3))


def test_an_absent_device_cannot_be_tuned_for():
    with pytest.raises(Exception, match="tuning needs the device"):
        compiled(lambda x: x + 1, target=HOPPER, tune=1)[0](torch.ones(3))


@pytest.mark.parametrize("target", [HOPPER, "cpu:avx2"])
@pytest.mark.parametrize("rows", [1, 16])
def test_quantised_weights_are_converted_in_the_product(target, rows):
    def linear(x, codes, scale):
        return F.linear(x, codes.to(x.dtype)) * scale

    inputs = meta(rows, 4096), meta(4096, 4096, dtype=torch.int8), meta(4096)
    (kernel,) = report_of(linear, *inputs, target=target).kernels
    assert "is stored" not in kernel.explain() and "made from in0" not in kernel.explain()


@pytest.mark.parametrize("target", [HOPPER, "cpu:avx2"])
def test_a_convolution_with_a_pool_is_as_fused_as_the_op(target):
    x, w = meta(8, 64, 34, 34), meta(64, 64, 3, 3)
    op = es.op(
        "c[N, F, H, W] +=! x[N, C, H + R, W + S] * w[F, C, R, S];"
        "y[N, F, H, W] >=! relu(c[N, F, 2 * H + P, 2 * W + Q]) where P in 2, Q in 2",
        target=target,
    )
    specs = (es.Spec("bfloat16", tuple(each.shape)) for each in (x, w))
    report = report_of(lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2), x, w, target=target)
    launches = len(op._variant(*specs).plan[1].launches)
    assert sum(kernel.launches for kernel in report.kernels) == launches


@pytest.mark.parametrize(("rows", "programs"), [(32, 2), (1024, 1)])
def test_on_a_cpu_two_products_fuse_only_over_many_rows(rows, programs):
    inputs = (meta(*shape, dtype=torch.float32) for shape in ((rows, 128), (128, 512), (512, 256)))
    report = report_of(lambda x, a, b: (x @ a).relu() @ b, *inputs, target="cpu:avx2")
    assert len(report.kernels) == programs


def test_a_batch_norm_over_few_long_channels_is_split():
    def norm(x):
        return F.batch_norm(x, None, None, training=True)

    (kernel,) = report_of(norm, meta(64, 28, 28, 128).permute(0, 3, 1, 2)).kernels
    assert "its columns are too few" in kernel.explain() and kernel.estimate < 6 * kernel.roofline


def test_attention_that_is_spelt_out_stays_whole_before_a_projection():
    def layer(q, k, v, w):
        mixed = (q @ k.transpose(1, 2)).softmax(-1) @ v
        return mixed.transpose(0, 1).reshape(-1, 128) @ w

    report = report_of(layer, *(meta(8, 2048, 32) for _ in range(3)), meta(128, 128))
    assert titles(report) == [(1, "2 bmm, softmax, clone"), (1, "mm")]
