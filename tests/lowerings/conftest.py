from contextlib import contextmanager

import pytest
import torch

import einsmith.torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def served():
    """A block in which the named operators run on generated kernels, and all others on ATen's."""

    @contextmanager
    def block(*names):
        with einsmith.torch.use(only=names) as log:
            yield log
        assert all(log.served[name] and not log.fallbacks[name] for name in names), str(log)

    return block
