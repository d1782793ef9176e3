"""What a back end outside the package builds on. `docs/backends.md` says how."""

from einsmith.devices.device import Device
from einsmith.targets.backend import Backend
from einsmith.targets.buffers import BufferDriver, Dispatch, Window
from einsmith.targets.driver import Binary, Builder, Driver, ResourceError
from einsmith.targets.family import Family
from einsmith.targets.opencl.detect import handle_at as opencl_device
from einsmith.targets.opencl.driver import OpenClDriver
from einsmith.targets.simt.dialect import Dialect
from einsmith.targets.simt.dialects import cuda as cuda_dialect
from einsmith.targets.simt.dialects import opencl as opencl_dialect
from einsmith.targets.simt.family import simt_family
from einsmith.targets.source import Source

__all__ = [
    "Backend",
    "Binary",
    "BufferDriver",
    "Builder",
    "Device",
    "Dialect",
    "Dispatch",
    "Driver",
    "Family",
    "OpenClDriver",
    "ResourceError",
    "Source",
    "Window",
    "cuda_dialect",
    "opencl_device",
    "opencl_dialect",
    "simt_family",
]
