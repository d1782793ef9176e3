"""Einsmith: write the math, get a fused, verified, tuned kernel.

The names in `__all__` are public, here and in `plugin`, `conformance`, `torch` and `compat`.
Every other module is internal, and may change in any release.
"""

from einsmith.api.device_array import DeviceArray, to_device
from einsmith.api.einsum import einsum, tensordot, transpose
from einsmith.api.exported import load
from einsmith.api.model import Model, model
from einsmith.api.op import Op, op
from einsmith.api.spec import Spec
from einsmith.backends.cpu.fork import guard_forks as _guard_forks
from einsmith.errors import Error, ProgramError, ShapeError, StoreWarning, TargetError
from einsmith.runtime.error_flags import synchronize
from einsmith.version import VERSION as _VERSION

__version__ = _VERSION

__all__ = [
    "DeviceArray",
    "Error",
    "Model",
    "Op",
    "ProgramError",
    "ShapeError",
    "Spec",
    "StoreWarning",
    "TargetError",
    "einsum",
    "load",
    "model",
    "op",
    "synchronize",
    "tensordot",
    "to_device",
    "transpose",
]

_guard_forks()
