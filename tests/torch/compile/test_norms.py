"""Norms and biases in training, whose long sums ride on other kernels, against float64."""

import copy

import pytest
import torch
from torch import nn

from tests.torch.compile.support import assert_same, compiled, strict

pytestmark = strict


def _convolutions():
    layers = [nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 8, 3, padding=1)]
    layers[0].bias.data += 100  # a mean far from 0
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return model, torch.randn(4, 4, 23, 25).to(memory_format=torch.channels_last)


def _perceptron(norm):
    model = nn.Sequential(
        nn.Linear(8, 24), norm(24), nn.Linear(24, 16), nn.GELU(), nn.Linear(16, 8)
    )
    return model, torch.randn(3, 101, 8)


MODELS = {
    "batch norm": _convolutions,
    "layer norm": lambda: _perceptron(nn.LayerNorm),
    "RMS norm": lambda: _perceptron(nn.RMSNorm),
}


def _step(model, call, x):
    y = call(x)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 3
    gradients = torch.autograd.grad((y * weights).sum(), [*model.parameters()])
    # A bias before a batch norm has a gradient of 0, so all are judged by the largest.
    together = torch.cat([each.flatten() for each in gradients])
    return [each.double().cpu() for each in (y, together, *model.buffers())]


@pytest.mark.parametrize(
    ("device", "options"),
    [
        pytest.param("cpu", {}, marks=pytest.mark.slow),
        pytest.param("cpu", {"target": "cuda:interpreter"}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"dynamic": True}, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", MODELS)
def test_a_step_agrees_with_float64(name, device, options, no_build_workers, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model, x = MODELS[name]()
    exact = copy.deepcopy(model).double()
    call, report = compiled(model.to(device), **options)
    assert_same(_step(model, call, x.to(device)), _step(exact, exact, x.double()), 2e-4)
    is_fused = any("partial sums" in kernel.explain() for kernel in report.kernels)
    assert is_fused or (name, device, options) == ("batch norm", "cpu", {})
