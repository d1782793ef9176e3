"""A test of a fused 16-bit value sees it rounded, and takes numbers as ATen takes them."""

import pytest
import torch
import torch.nn.functional as F

from einsmith.torch.compile import Report, backend
from tests.faults.support import BF16, COMPILE, F16, assert_eager

each_type = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


def every_finite(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return values.nan_to_num(1, 1, 1).to(device)


def _rows(x):
    return x.view(-1, 8)


TESTS = {
    "infinities": lambda x: ((x * 3).isinf(), (x * x / x).isfinite(), (x * 3).nan_to_num(0, 1, 2)),
    "comparisons": lambda x: (x / 4 * 3 >= 0.7, x * 3 * 5 == x * 15, x * 3 > 257, x + 1 != 1),
    "steps": lambda x: ((x * 3).floor(), (x * 0.75).ceil(), (x * 3).frac(), (x * 2**-12).sign()),
    "casts": lambda x: ((x.clamp(-99, 99) * 7).int(), (x * 2**-12).bool(), (x * 3).float()),
    "places": lambda x: (_rows(x / 64 + 1).argmax(1), _rows(x * 2**-12).count_nonzero(1)),
}


@pytest.mark.mostly_slow(3)
@each_type
@pytest.mark.parametrize("name", TESTS)
def test_on_every_value(device, dtype, name):
    assert_eager(TESTS[name], every_finite(dtype, device), ways=COMPILE, tolerance=0)


MASKED = {
    "hardtanh": lambda x: F.hardtanh(x, -0.3, 0.7),
    "fused": lambda x: F.leaky_relu(x * 0.75 - 1) + F.relu6(x * 7) + (x * 3).clamp(-0.3, 0.7),
}


@pytest.mark.mostly_slow(4)
@each_type
@pytest.mark.parametrize("name", MASKED)
def test_masks_of_gradients(device, dtype, name):
    x = every_finite(dtype, device).clamp(-8, 8)
    assert_eager(MASKED[name], x, grad=True, tolerance=0.05)


@each_type
def test_a_quotient_by_a_number_is_cut_unrounded(dtype):
    x = every_finite(dtype, "cpu").clamp(-99, 99)
    assert_eager(lambda x: x.div(0.7, rounding_mode="trunc"), x, tolerance=0)


@each_type
@pytest.mark.parametrize("threshold", [1, 20])
def test_the_threshold_of_softplus(device, dtype, threshold):
    x = every_finite(dtype, device).clamp(-99, 99)
    assert_eager(lambda x: F.softplus(x * 0.7, threshold=threshold), x, ways=COMPILE)


def test_a_third_reaches_a_third(device):
    assert_eager(lambda x: x / 3 >= 1 / 3, torch.ones(9, dtype=BF16, device=device))


def test_a_guard_scrubs_a_product_in_the_product_s_own_kernel(device):
    def scrubbed(x, w):
        y = x @ w
        return torch.where(y.isinf(), 0, y)

    x, report = torch.full((32, 64), 200.0, dtype=F16, device=device), Report()
    x[:16] = 0.5
    torch.compiler.reset()
    ours = torch.compile(scrubbed, backend=backend, options={"report": report})
    assert torch.equal(ours(x, x.T), scrubbed(x, x.T))
    (kernel,) = report.kernels
    assert kernel.launches == 1 or device == "cuda"  # where a pre-pass may copy an operand
