"""Builds the suite's small forms as SYCL, runs them on SYCL's default device, and checks them.

    micromamba create -n sycl -c conda-forge dpcpp_linux-64 intel-opencl-rt
    micromamba activate sycl
    LD_LIBRARY_PATH=$CONDA_PREFIX/lib .venv/bin/python -m scripts.check_sycl [ROW ...]

`CXX_SYCL` names another compiler than `icpx`.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.accuracy import accuracy, exact_result
from benchmarks.row import make_op
from benchmarks.suite import select, workloads
from einsmith.backends.buffers import BufferDriver, Window
from einsmith.backends.registry import device_for
from einsmith.backends.sycl import SyclBackend

RUNTIME = """#include <sycl/sycl.hpp>
static sycl::queue& queue() { static auto* made = new sycl::queue; return *made; }
extern "C" void* the_queue() { return &queue(); }
extern "C" void* allocate(size_t size) { return sycl::aligned_alloc_shared(256, size, queue()); }
extern "C" void finish() { queue().wait_and_throw(); }
"""


def build(sources, folder):
    """One library, since the compiler takes seconds to read SYCL's header."""
    parts = [RUNTIME]
    for number, source in enumerate(sources):
        text = source.text.replace(f"void {source.name}(", f"void kernel_{number}(")
        parts.append(f"namespace k{number} {{\n{text}}}\n")
    Path(folder, "kernels.cpp").write_text("\n".join(parts))
    options = ["-fsycl", "-fp-model=precise", "-O1", "-shared", "-fPIC", "kernels.cpp"]
    compiler = os.environ.get("CXX_SYCL", "icpx")
    subprocess.run([compiler, *options, "-o", "kernels.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(Path(folder, "kernels.so")))


class SyclDriver(BufferDriver):
    """A buffer is an array over shared USM."""

    def __init__(self, library, sources):
        super().__init__(device_for("sycl"))
        self.library, self.sources = library, sources
        library.the_queue.restype = library.allocate.restype = ctypes.c_void_p

    def create(self, size):
        address = self.library.allocate(ctypes.c_size_t(size))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def write(self, buffer, offset, data):
        buffer[offset : offset + data.size] = data

    def read(self, buffer, offset, size):
        return buffer[offset : offset + size].copy()

    def load(self, source, binary):
        kernel = getattr(self.library, f"kernel_{self.sources.index(source)}")

        def dispatch(blocks, values):
            arguments = [
                ctypes.c_void_p(each.buffer.ctypes.data + each.origin)
                if isinstance(each, Window)
                else np.ctypeslib.as_ctypes_type(each.dtype)(each.item())
                for each in values
            ]
            kernel(ctypes.c_void_p(self.library.the_queue()), ctypes.c_size_t(blocks), *arguments)
            self.synchronize()

        return dispatch

    def synchronize(self):
        self.library.finish()

    def measure(self, calls, budget):
        raise NotImplementedError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*")
    rows = select(workloads("small", "bfloat16"), parser.parse_args().rows)
    torch.manual_seed(0)
    cases = [(row, make_op(row, "sycl"), row.sample("cpu")) for row in rows]
    kernels = (
        kernel for _, op, inputs in cases for kernel in op._variant(*inputs).artifact.kernels
    )
    sources, wrong = list(dict.fromkeys(source for source, _ in kernels)), 0
    with tempfile.TemporaryDirectory() as folder:
        driver = SyclDriver(build(sources, folder), sources)
        with mock.patch.object(SyclBackend, "open", lambda self, index: driver):
            for row, op, inputs in cases:
                found = accuracy(
                    op(*inputs), exact_result(row, inputs), op._variant(*inputs).program
                )
                print(row.name, "right" if found.is_right else f"WRONG: {found}", flush=True)
                wrong += not found.is_right
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
