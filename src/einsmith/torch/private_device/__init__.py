"""A PyTorch device over the `webgpu` and `opencl` targets, as its PrivateUse1 back end."""

from __future__ import annotations

import torch

from einsmith.api.library import Location
from einsmith.api.pytorch import PRIVATE_TARGETS, device_at
from einsmith.errors import TargetError


def device(target: str = "webgpu", index: int = 0) -> torch.device:
    """The `torch.device` of a `"webgpu"` or `"opencl"` device, for `model.to` and every factory.

    The first call makes it PyTorch's accelerator, for the rest of the process.
    """
    from einsmith.backends.registry import driver_for
    from einsmith.torch.private_device.registration import register

    if not isinstance(target, str) or target not in PRIVATE_TARGETS:
        raise TargetError(
            f"a PyTorch device is 'webgpu' or 'opencl', not {target!r};"
            " PyTorch has its own for the other targets"
        )
    if isinstance(index, bool) or not isinstance(index, int) or index < 0:
        raise TargetError(f"a device's index is an integer from 0, not {index!r}")
    driver_for(target, index)  # raises if it is absent
    module = register()
    module.set_device(chosen := device_at(Location(target, index)))
    return chosen
