"""What a back end outside the package builds on. `docs/internals/backends.md` says how."""

from einsmith.backends.backend import Backend
from einsmith.backends.buffers import BufferDriver, Dispatch, Window
from einsmith.backends.driver import Binary, Builder, Driver
from einsmith.backends.opencl.detect import handle_at as opencl_device
from einsmith.backends.opencl.driver import OpenClDriver
from einsmith.codegen.emitter import Emitter as Family
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.dialects import cuda as cuda_dialect
from einsmith.codegen.simt.dialects import opencl as opencl_dialect
from einsmith.codegen.simt.emitter import simt_emitter as simt_family
from einsmith.codegen.source import Source
from einsmith.devices.device import Device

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
