"""Skips for what the README does not ask a machine to have. CI has it all, and may not skip."""

import shutil

import pytest

import einsmith as es
from einsmith.backends.registry import device_for

DRIVERS = ("opencl", "webgpu")


def require(*names):
    """Each is a target that needs a driver, or else a program."""
    for name in names:
        if name in DRIVERS:
            try:
                device_for(name)
            except es.TargetError:
                pytest.skip(f"{name} has no driver here")
        elif shutil.which(name) is None:
            pytest.skip(f"needs {name}")


def needing(name, *values):
    """A test's parameters, or with none `name` itself."""
    return pytest.param(*(values or [name]), marks=pytest.mark.needs(name))
