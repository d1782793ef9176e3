"""Uses `cuda` as on a machine with neither PyTorch nor Triton. The driver is the mock, whose
launches run each kernel's CUDA C on the CPU, from the parameters that the driver was given."""

# ruff: noqa: E402
import ctypes
import sys

sys.modules["torch"] = sys.modules["triton"] = None

import numpy as np

import einsmith as es
from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.cuda.library import SharedLibrary
from einsmith.backends.registry import backend_named, device_for
from tests.backends.cuda.mock_gpu import ON_LAUNCH, ON_LOAD
from tests.codegen.simt import shim

sources = {}
entries = []


@ON_LOAD
def on_load(image, name):
    binary = shim.Builder().build(sources[name.decode()], device_for("cuda"))
    entries.append(shim._load(binary.code).entry)
    return len(entries) - 1


@ON_LAUNCH
def on_launch(position, config, parameters):
    return bool(run(entries[position], parameters, 0, config[0].gridDimX, config[0].blockDimX))


def call(op, *arrays):
    for source, binary in op._variant(*arrays).artifact.kernels:
        assert source.language == "cuda" and binary.code.startswith(b"\x7fELF")
        sources[source.name] = source
    return op(*arrays)


run, mock = shim._runner(), ctypes.CDLL(sys.argv[1])
backend_named("cuda").open = lambda index: CudaDriver(index, SharedLibrary(sys.argv[1]))
for hook, function in (("mock_on_load", on_load), ("mock_on_launch", on_launch)):
    ctypes.c_void_p.in_dll(mock, hook).value = ctypes.cast(function, ctypes.c_void_p).value

random = np.random.default_rng(0)
a, b = (random.standard_normal(shape).astype(np.float32) for shape in ((33, 20), (20, 20)))
product = es.op("c[M, N] +=! a[M, K] * b[K, N] * scale", target="cuda")
np.testing.assert_allclose(call(product, a, b, 0.5), a @ b / 2, atol=1e-4)

on_gpu = es.to_device(b, "cuda")
twice = call(product, call(product, es.to_device(a, "cuda"), on_gpu, 1.0), on_gpu, 2.0)
assert twice.device == "cuda:0" and twice.__cuda_array_interface__["shape"] == (33, 20)
np.testing.assert_allclose(twice.numpy(), a @ b @ b * 2, atol=1e-3)

try:
    call(es.op("y[I] = x[ids[I]]", target="cuda"), a[0], np.array([3, 20]))
except IndexError as error:
    print(error)
