from contextlib import contextmanager

import pytest

import einsmith.torch


@pytest.fixture
def served():
    """A block in which the named operators run on generated kernels, and all others on ATen's."""

    @contextmanager
    def block(*names):
        with einsmith.torch.use(only=names) as log:
            yield log
        assert all(log.served[name] and not log.fallbacks[name] for name in names), str(log)

    return block
