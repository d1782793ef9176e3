import pytest

from tests.codegen.simt import shim


@pytest.fixture
def on_cpu(request):
    """Gives a function that makes a GPU target run on the CPU for the rest of the test."""

    def start(target, device=None):
        patched = shim.shimmed(target, device)
        request.addfinalizer(lambda: patched.__exit__(None, None, None))
        return patched.__enter__()

    return start
