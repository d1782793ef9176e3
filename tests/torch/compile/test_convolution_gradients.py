"""The gradients of convolutions and pools, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.torch.compile.support import assert_same, compiled, strict

pytestmark = strict

DEVICES = pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.bfloat16, 2**-7, marks=pytest.mark.gpu),
    ],
)
# The image, the filters, and then the stride, the padding, the dilation and the groups.
CONVOLUTIONS = {
    "strided": ((16, 64, 28, 28), (72, 64, 3, 3), 2, 1, 1, 1),
    "one tap, strided": ((5, 64, 15, 14), (128, 64, 1, 1), 2, 0, 1, 1),
    "one tap in the padding": ((3, 8, 11, 9), (16, 4, 1, 3), (3, 2), (2, 1), 1, 2),
    "a small batch": ((3, 64, 24, 40), (64, 64, 3, 3), 1, 1, 1, 1),
    "odd and strided": ((9, 40, 19, 23), (88, 40, 5, 3), (3, 2), (1, 0), 1, 1),
    "fewer taps than the stride": ((4, 16, 17, 16), (32, 16, 2, 2), 3, 1, 1, 1),
    "dilated and strided": ((8, 32, 20, 20), (32, 32, 3, 3), 2, 3, 3, 1),
    "few channels": ((4, 3, 40, 48), (64, 3, 7, 7), 2, 3, 1, 1),
}


def with_gradients(function, *inputs):
    """The result, and the gradients under a cotangent that every float type holds exactly."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    cotangent = torch.randint(-8, 9, result.shape, generator=torch.Generator().manual_seed(1))
    return [result, *torch.autograd.grad(result, inputs, cotangent.to(result))]


def check(function, inputs, tolerance):
    ours, report = compiled(function)
    results = with_gradients(ours, *inputs)
    exact = with_gradients(function, *(each.cpu().double() for each in inputs))
    assert_same([each.cpu().double() for each in results], exact, tolerance)
    assert not report.fallbacks
    return report


def image(shape, device, dtype, layout=torch.channels_last):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, dtype, memory_format=layout)


@pytest.mark.sampled(4)
@pytest.mark.mostly_slow(8)
@DEVICES
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_convolution(layout, name, device, dtype, tolerance):
    *shapes, stride, padding, dilation, groups = CONVOLUTIONS[name]
    inputs = [image(shape, device, dtype, layout) for shape in shapes]

    def layer(x, w):
        return F.conv2d(x.relu(), w, None, stride, padding, dilation, groups)

    check(layer, inputs, tolerance)


def test_an_infinite_gradient_reaches_only_the_pixels_that_its_window_covers():
    x, w = image((1, 16, 12, 12), "cpu", torch.float32), image((16, 16, 3, 3), "cpu", torch.float32)
    cotangent = torch.ones(1, 16, 6, 6)
    cotangent[0, 0, 2, 3] = torch.inf
    ours, _ = compiled(lambda x: F.conv2d(x, w, None, 2, 1))
    (gradient,) = torch.autograd.grad(ours(x.requires_grad_()), x, cotangent)
    covered = torch.zeros(12, 12, dtype=torch.bool)
    covered[3:6, 5:8] = True
    assert torch.equal(~gradient.isfinite(), covered.expand_as(gradient))


@pytest.mark.mostly_slow(2)
@DEVICES
@pytest.mark.parametrize(("side", "saved"), [(21, "int16"), (190, "int32")])
def test_a_maximum_pool_saves_narrow_indices(side, saved, device, dtype, tolerance):
    x = image((2, 8, side, side - 1), device, dtype)
    report = check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), [x], tolerance)
    backward = report.kernels[-1].program.splitlines()
    inputs = " ".join(line for line in backward if line.startswith("input"))
    assert saved in inputs and "int64" not in inputs


@pytest.mark.sampled(3)
@pytest.mark.slow
@pytest.mark.parametrize(("batch", "taps", "stride"), [(64, 3, 2), (64, 1, 2), (6, 3, 1)])
def test_every_pass_of_a_wide_convolution_is_hoppers(batch, taps, stride):
    shapes = (batch, 256, 28, 28), (512, 256, taps, taps)
    inputs = [image(shape, "meta", torch.bfloat16).requires_grad_() for shape in shapes]
    ours, report = compiled(
        lambda x, w: F.conv2d(x, w, None, stride, taps // 2), target="cuda:sm_90"
    )
    result = ours(*inputs)
    result.backward(torch.empty_like(result))
    source = "\n".join(kernel.source for kernel in report.kernels)
    assert source.count("es_commit_products();") >= 3 and "tl.dot" not in source
