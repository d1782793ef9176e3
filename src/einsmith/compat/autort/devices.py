"""The best GPU that is present, and the times of the operators that run on it."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from einsmith import settings
from einsmith.errors import TargetError

if TYPE_CHECKING:
    import torch


def default_target() -> str:
    """PyTorch's own GPU, else one through wgpu, else one through OpenCL, else the CPU.

    A driver that emulates a GPU on the CPU counts only where its variable has chosen it.
    """
    if find_spec("torch") is None:
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "rocm" if torch.version.hip else "cuda"
    portable = sorted(("webgpu", "opencl"), key=lambda each: not settings.device_filter(each))
    for target in portable:
        with suppress(TargetError):
            detect = import_module(f"einsmith.backends.{target}.detect")
            if not detect.is_emulated(0) or settings.device_filter(target):
                return target
    return "cpu"


def device() -> torch.device:
    """The best GPU that is present, or else the CPU."""
    if find_spec("torch") is None:
        raise TargetError("autort.device() needs PyTorch: pip install 'einsmith[torch]'")
    import torch

    if (target := default_target()) in ("cuda", "rocm"):
        return torch.device("cuda", torch.cuda.current_device())
    made: torch.device = (
        torch.device("cpu") if target == "cpu" else import_module("einsmith.torch").device(target)
    )
    return made


def profile() -> AbstractContextManager[object]:
    """Prints the calls and the time of each operator that runs in the block."""
    from einsmith.compat.autort.profiles import OperatorTimes

    return OperatorTimes()
