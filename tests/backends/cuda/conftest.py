import pytest

from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.cuda.library import SharedLibrary
from einsmith.backends.registry import driver_for
from tests.backends.cuda.mock_gpu import MockGpu
from tests.backends.cuda.rig import Rig


@pytest.fixture
def rig(request, tmp_path):
    """A driver: the interpreter, the mock library or a real GPU, as the test's parameter says."""
    pytest.importorskip("triton")
    kind = getattr(request, "param", "interpreter")
    if kind == "interpreter":
        yield Rig(driver_for("cuda:interpreter"))
    elif kind == "mock":
        mock = MockGpu(tmp_path)
        yield Rig(CudaDriver(0, SharedLibrary(mock.path)), mock)
        assert not mock.errors
    else:
        yield Rig(driver_for("cuda"))
