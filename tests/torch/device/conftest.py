import pytest
import torch

import einsmith.torch
from tests.needs import require


@pytest.fixture(params=["webgpu", "opencl"])
def device(request):
    require(request.param)
    return einsmith.torch.device(request.param)


@pytest.fixture
def on_device_only(device):
    """Fails a test in which any operator has run on the CPU."""
    (log := torch.einsmith.log).clear()
    yield
    assert not log.fallbacks, str(log)
