import numpy as np
import pytest

from einsmith.kernel_cache import building


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def random(rng):
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)


@pytest.fixture
def builds(monkeypatch):
    """The artifacts that calls have had to compile so far."""
    made, build = [], building.build_first

    def counted(*args):
        made.append(build(*args))
        return made[-1]

    monkeypatch.setattr(building, "build_first", counted)
    return made
