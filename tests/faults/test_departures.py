"""Corners in which ATen's result is not the plain formula's."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import einsmith as es
from einsmith.torch import ops
from tests.faults.support import BF16, F32, F64, assert_eager, randn, through

PRODUCTS = {
    "addmm": lambda c, a, alpha: torch.addmm(c, a, c, alpha=alpha),
    "addmv": lambda c, a, alpha: torch.addmv(c[0], a, c[0], alpha=alpha),
    "addbmm": lambda c, a, alpha: torch.addbmm(c, a[None], c[None], alpha=alpha),
    "baddbmm": lambda c, a, alpha: torch.baddbmm(c, a[None], c[None], alpha=alpha),
    "addr": lambda c, a, alpha: torch.addr(c, a[0], c[0], alpha=alpha),
}


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("name", PRODUCTS)
def test_an_alpha_of_zero_hides_nan_where_aten_does(device, name):
    c = randn(20, 20, device=device)
    nan = torch.full_like(c, math.nan)
    assert_eager(PRODUCTS[name], c, c, 2, then=[(c, nan, 0), (c, c, 3)])


@pytest.mark.parametrize("way", ["compile", "enable"])
def test_kernels_follow_the_default_type(device, way):
    def function(i):
        return i > 256.5, (i * 1.001).double(), i / 3

    i, ours = torch.tensor([257, 5, 2**24 + 1], device=device), through(way, function)
    try:
        for dtype in (BF16, F32, F64, F32):
            torch.set_default_dtype(dtype)
            for found, expected in zip(ours(i), function(i), strict=True):
                assert_close(found, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
    finally:
        torch.set_default_dtype(F32)


@pytest.mark.parametrize(
    ("dtype", "label"),
    [
        (torch.float8_e4m3fnuz, "fp8"),
        (torch.float8_e4m3fnuz, "fp8_e4m3"),
        (torch.float8_e5m2fnuz, "fp8_e5m2"),
        (torch.float8_e5m2, "fp8"),
    ],
)
def test_a_float8_cache_keeps_its_own_format(device, dtype, label):
    new = (randn(2, 16, device=device) * 30) ** 3
    cache = torch.zeros(1, 2, 16, device=device).to(dtype)
    slots, most = torch.arange(2, device=device), torch.finfo(dtype).max
    ops.concat_and_cache_mla(new[:, :8], new[:, 8:], cache, slots, label, 2.0)
    assert torch.equal(cache[0].float(), (new / 2).clamp(-most, most).to(dtype).float())


def test_a_float8_cache_of_another_format_is_refused():
    new, cache = torch.ones(1, 8), torch.zeros(1, 2, 16).to(torch.float8_e5m2)
    with pytest.raises(es.ShapeError, match="float8_e5m2"):
        ops.concat_and_cache_mla(new, new, cache, torch.tensor([0]), "fp8_e4m3")


def test_a_norm_in_place_has_its_gradients(device):
    def fused(x, residual, weight):
        return ops.fused_add_rms_norm(x * 1, residual * 1, 8, weight)

    def plain(x, residual, weight):
        return torch.rms_norm(x + residual, [8], weight, 1e-5), x + residual

    leaves = [randn(*shape, device=device).requires_grad_() for shape in ((3, 8), (3, 8), (8,))]
    found, expected = (
        torch.autograd.grad(sum(y.sin().sum() for y in function(*leaves)), leaves)
        for function in (fused, plain)
    )
    assert_close(found, expected)


def test_attention_refuses_a_tangent():
    q = randn(1, 2, 1, 8)
    with forward_ad.dual_level(), pytest.raises(es.ProgramError, match="forward-mode"):
        ops.flash_attention_forward(forward_ad.make_dual(q, q), q, q)
