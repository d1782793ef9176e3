import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, no_build_workers):
    import torch

    torch.manual_seed(0)
    return request.param
