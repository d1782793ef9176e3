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
