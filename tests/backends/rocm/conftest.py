import pytest

from tests.backends.rocm.mock_gpu import MockHip


@pytest.fixture
def mock(tmp_path):
    with MockHip(tmp_path).as_the_target() as made:
        yield made
    assert not made.errors
