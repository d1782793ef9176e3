"""A back end for an imaginary accelerator: no float64, a warp of 128, and 8 KiB of shared memory.

It is programmed in OpenCL C, so any OpenCL device can stand in for it:

    pip install ./examples/plugin
    python -m einsmith.conformance wide
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from einsmith import TargetError, plugin

WIDE = plugin.Device(
    target="wide",
    arch="w1",
    name="Wide 1",
    units=4,
    features=(),
    types=("int32", "int64", "uint32", "uint64", "float32"),  # narrower ones are emulated
    refused=("float64",),
    bandwidth=5e10,
    flops=(("float32", 1e12),),
    local_bytes=8192,
    cache_bytes=1 << 20,
    registers=32768,
    warp=128,
    max_threads=256,
    max_buffers=12,
)


def dialect(device: plugin.Device) -> plugin.Dialect:
    """OpenCL C, less the functions that the device's library lacks. Einsmith supplies those."""
    standard = plugin.opencl_dialect(device)
    functions = {key: text for key, text in standard.functions.items() if key[0] != "erf"}
    return replace(standard, functions=functions)


class WideBuilder:
    """Stands for the vendor's compiler, which rejects what the device cannot do."""

    def toolchain(self, device: plugin.Device) -> str:
        return "wide 1.0"

    def build(self, source: plugin.Source, device: plugin.Device) -> plugin.Binary:
        if unknown := re.search(r"\b(double|erf)\b", source.text):
            raise TargetError(f"{source.name} uses {unknown[0]}, which {device.name} lacks")
        threads = source.warps * device.warp
        if threads > device.max_threads or source.static_shared > device.local_bytes:
            raise plugin.ResourceError(f"{source.name} is too large for {device.name}")
        return plugin.Binary(source.text.encode(), {"threads": threads})


class WideBackend(plugin.Backend):
    name = "wide"

    def profile(self, arch: str) -> plugin.Device:
        if arch != WIDE.arch:
            raise TargetError(f"there is no wide architecture named {arch!r}; use wide:w1")
        return WIDE

    def families(self, device: plugin.Device) -> Sequence[plugin.Family]:
        return [plugin.simt_family(dialect(device))]

    def builders(self, device: plugin.Device) -> Mapping[str, plugin.Builder]:
        return {"opencl": WideBuilder()}

    def open(self, index: int) -> plugin.Driver:
        return plugin.OpenClDriver(plugin.opencl_device(index), WIDE)
