"""Emitters that have no compiler for a device, and what a program loses by that."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence

from einsmith.backends.registry import backend_named
from einsmith.codegen.emitter import Emitter
from einsmith.codegen.ranking import on_matrix_unit
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.plan.group import Group

_warned: set[str] = set()


def missing_tools(emitters: Sequence[Emitter], device: Device) -> dict[Emitter, str]:
    """For each emitter that cannot be built for the device, the reason and its fix."""
    builders, missing = backend_named(device.target).builders(device), {}
    for emitter in emitters:
        try:
            builders[emitter.language].toolchain(device)
        except TargetError as error:
            missing[emitter] = str(error)
    return missing


def matrix_unit_loss(missing: Mapping[Emitter, str], device: Device) -> str | None:
    """The warning, where Triton is missing: no other general emitter uses a matrix unit."""
    for emitter, reason in missing.items():
        if emitter.language == "triton":
            # Hopper's own kernels take the rest.
            which = "some products" if "wgmma" in device.features else "products"
            where = f"{device.target}:{device.arch}"
            return f"{which} on {where} run without the matrix unit, many times slower: {reason}"
    return None


def warn_if_matrix_unit_is_lost(
    missing: Mapping[Emitter, str], device: Device, chosen: Iterable[tuple[Group, Emitter]]
) -> None:
    """Once in a process. `chosen` is read only where a tool is missing."""
    message = matrix_unit_loss(missing, device)
    if message is None or message in _warned:
        return
    for group, emitter in chosen:
        if emitter.is_general and any(on_matrix_unit(group, device)):
            _warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
