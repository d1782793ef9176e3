"""Layers at sizes that take the tiled kernels, which op_db's small samples do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import einsmith.torch

IMAGE = (2, 12, 19, 23)
LAYERS = {
    "grouped convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2), IMAGE, (8, 6, 3, 3)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "a window wider than its image": (lambda x: F.avg_pool2d(x, 1280, ceil_mode=True), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, (30, 17), mode="bilinear"), IMAGE),
}


@pytest.mark.sampled(2, first=1)
@pytest.mark.mostly_slow(4, first=1)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_match_aten(name):
    layer, *shapes = LAYERS[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = layer(*inputs)
    grad = torch.randn_like(expected)
    with einsmith.torch.use() as log:
        result = layer(*inputs)
        grads = torch.autograd.grad(result, inputs, grad)
    assert len(log.served) == 2 and not log.fallbacks, log
    assert_close((result, *grads), (expected, *torch.autograd.grad(expected, inputs, grad)))


def test_eight_bit_products(device, served):
    x, y = torch.randint(-9, 9, (2, 48, 64), device=device, dtype=torch.int8)
    exact = x.double() @ y.double().T
    rows, columns = torch.rand(48, 1, device=device), torch.rand(1, 48, device=device)
    floats = x.to(torch.float8_e4m3fn), y.to(torch.float8_e4m3fn).T
    with served("_int_mm", "_scaled_mm"):
        whole = torch._int_mm(x, y.T)
        scaled = torch._scaled_mm(*floats, rows, columns, out_dtype=torch.bfloat16)
    assert_close((whole, scaled), (exact.int(), (exact * rows * columns).bfloat16()))
