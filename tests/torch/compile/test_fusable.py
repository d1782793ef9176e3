"""Calls that a graph once left to ATen."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.torch.compile.support import compiled, interpret, strict

pytestmark = strict


def agrees(monkeypatch, function, *calls, dynamic=False):
    interpret(monkeypatch)
    ours, report = compiled(function, dynamic)
    for arguments in calls:
        assert_close(ours(*arguments), function(*arguments))
    assert report.kernels and not report.fallbacks


def test_the_operators_that_flag_gems_adds(monkeypatch):
    def function(x, y):
        pointwise = x.fmin(y), x.hypot(y), x.i0(), x.signbit(), x.tanh().erfinv(), F.celu(x)
        folds = *x.aminmax(dim=1), x.trace(), x.logcumsumexp(1), x.histc(5)
        return *pointwise, *folds, F.pixel_unshuffle(x[None], 2), x.diagonal_scatter(y[:, 0], 1)

    agrees(monkeypatch, function, torch.randn(2, 4, 10))


def test_an_update_that_a_tensor_scales(monkeypatch):
    def function(x, y, rate):
        return x.clone().add_(y, alpha=rate), x.clone().addcmul_(y, y, value=rate)

    agrees(monkeypatch, function, (*torch.randn(2, 9), torch.tensor(0.3)))


def test_an_integer_operand_of_either_sign(monkeypatch):
    def function(x, small, n):
        arithmetic = x + n, x * n, small + n, small // n, small % n, small < n, x.clamp(min=n)
        return *arithmetic, x.roll(n, 1), x.triu(n), x.new_full([2], 2 * n + 1)

    x, small = torch.randn(6, 7), torch.arange(-9, 9, dtype=torch.int8)
    agrees(monkeypatch, function, *((x, small, n) for n in (-3, -5, 4, -2)), dynamic=True)


def test_a_write_through_as_strided(monkeypatch):
    def function(x, y):
        return (x * 2).as_strided_scatter(y, (2, 3), (1, 4), 1).as_strided_scatter(
            y[0], [3], [2]
        ) + 1

    agrees(monkeypatch, function, (torch.randn(3, 4), torch.randn(2, 3)))


def test_as_strided_scatter_into_an_input_heeds_its_storage(monkeypatch):
    def function(x, y):
        return x.as_strided_scatter(y, [2], [1], 3) + 1

    interpret(monkeypatch)
    ours, whole, y = compiled(function)[0], torch.randn(9), torch.randn(2)
    for start in (0, 2):
        assert_close(ours(whole[start : start + 6], y), function(whole[start : start + 6], y))
