import pytest

from tests.backends.cuda.mock_gpu import MockGpu
from tests.export.caller import Bench


@pytest.fixture(params=["cpu", "mock", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, tmp_path):
    if request.param != "mock":
        yield Bench(request.param, tmp_path)
        return
    mock = MockGpu(tmp_path)
    yield Bench("cuda:sm_90", tmp_path, mock)
    assert not mock.errors
    assert mock.variable("modules").value == 0, "a destroyed handle left a module loaded"
