import pytest

from tests.service.clients import Service
from tests.tune.machines import Machines


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One service for the tests that leave it as they found it: running, and with no open job."""
    with Machines(tmp_path_factory.mktemp("service")) as machines:
        yield Service(machines.service())


@pytest.fixture
def machines(tmp_path):
    with Machines(tmp_path) as machines:
        yield machines
