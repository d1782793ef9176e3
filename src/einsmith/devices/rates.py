"""Rates that follow from what a GPU, or its description, says of itself."""

from __future__ import annotations

from dataclasses import replace

from einsmith.devices.device import Device

_SUSTAINED = 0.9
"""The share of its memory's nominal bandwidth that a GPU reaches."""


def sustained_bandwidth(kilohertz_bits: int) -> float:
    """From a memory's clock times its bus's width, at two transfers a cycle."""
    return _SUSTAINED * (2 * 1000 * kilohertz_bits / 8)


def with_units(device: Device, units: int) -> Device:
    """The same design with another count of multiprocessors."""
    flops = tuple((label, rate * (units / device.units)) for label, rate in device.flops)
    return replace(device, units=units, flops=flops)
