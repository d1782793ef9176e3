"""A mock of HIP's runtime. Triton's kernels run on the interpreter, and HIP's on the CPU shim."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from einsmith.backends.registry import backend_named, device_for
from einsmith.backends.rocm.driver import RocmDriver
from einsmith.backends.rocm.library import HipLibrary
from einsmith.codegen.arguments import scalar_type
from einsmith.ir.expr import Param, Sym
from tests.backends.cuda.mock_gpu import MockGpu, cuda_header
from tests.codegen.simt import shim


def hip_headers():
    """Triton ships AMD's headers too."""
    return f"-I{cuda_header().parents[2] / 'amd' / 'include'}"


class MockHip(MockGpu):
    source = Path(__file__).with_name("mock_hip.c")
    macro = "ES_HIP_LIBRARY"

    def __init__(self, folder, *flags):
        super().__init__(folder, hip_headers(), *flags)

    def pretend(self, name, arch, units):
        for variable, text in (("name", name), ("arch", arch)):
            self.variable(variable, ctypes.c_char * 64).value = text.encode()
        self.variable("units").value = units

    def teach(self, source, binary):
        if source.language == "triton":
            super().teach(source, binary)
        elif source.language == "hip":
            warp = binary.facts["threads"] // source.warps
            device = device_for("rocm:gfx942" if warp == 64 else "rocm:gfx1031")
            kernel = shim.Kernel(shim.Builder().build(source, device), binary.facts["threads"])
            self.kernels.append((binary, kernel, list(map(_kind, source.arguments))))

    def driver(self, index=0):
        driver = RocmDriver(index, HipLibrary([self.path]))
        link = driver.link

        def taught(kernels, *others):
            for kernel in kernels:
                self.teach(*kernel)
            return link(kernels, *others)

        driver.link = taught
        return driver

    @contextmanager
    def as_the_target(self):
        """Meanwhile, `rocm` runs on this."""
        backend = backend_named("rocm")
        with patch.object(backend, "open", self.driver), patch.dict(vars(backend), _drivers={}):
            yield self


def _kind(argument):
    if not isinstance(argument, Sym | Param):
        return "address"
    dtype = scalar_type(argument)
    return f"{dtype.kind[0]}{dtype.bits}"
