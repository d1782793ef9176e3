"""A mock libcuda whose launches run on the interpreter, from the bytes that the driver is given."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from einsmith.backends.cuda.build import IrBuilder
from einsmith.backends.cuda.interpreter.function import InterpretedKernel
from einsmith.backends.cuda.interpreter.memory import AddressRange, Machine, TensorMap
from einsmith.backends.cuda.interpreter.syntax import parse
from einsmith.backends.cuda.library import CUlaunchConfig
from einsmith.backends.registry import device_for

ON_LOAD = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.POINTER(CUlaunchConfig), ctypes.POINTER(ctypes.c_void_p)
)
SCALARS = {"i32": np.int32, "i64": np.int64, "f32": np.float32, "f64": np.float64}
MAP = np.dtype(
    [
        ("address", "u8"),
        ("dims", "u8", 5),
        ("strides", "u8", 5),
        ("box", "u4", 5),
        ("type", "u4"),
        ("rank", "u4"),
        ("swizzle", "u4"),
    ]
)


def cuda_header():
    """Triton ships NVIDIA's header."""
    spec = importlib.util.find_spec("triton")
    if spec is None:
        pytest.skip("Triton is not installed")
    return Path(spec.origin).parent / "backends" / "nvidia" / "include" / "cuda.h"


def compile_c(*arguments):
    if shutil.which("cc") is None:
        pytest.skip("no C compiler is installed")
    command = ["cc", f"-I{cuda_header().parent}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def read(address, dtype):
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0]


class MockGpu:
    source = Path(__file__).with_name("mock_cuda.c")
    macro = "ES_CUDA_LIBRARY"
    """It names the library in an export."""

    def __init__(self, folder, *flags):
        self.path = str(folder / f"{self.source.stem}.so")
        flags += "-shared", "-fPIC", "-Wall", "-Werror"
        # Bound to itself, so that a real libcuda in the process cannot take its calls.
        compile_c(*flags, "-Wl,-Bsymbolic", self.source, "-o", self.path)
        self.library = ctypes.CDLL(self.path)
        self.kernels, self.launches, self.maps, self.errors = [], [], [], []
        self._hooks = {"on_load": ON_LOAD(self._load), "on_launch": ON_LAUNCH(self._launch)}
        for name, hook in self._hooks.items():
            self.variable(name, ctypes.c_void_p).value = ctypes.cast(hook, ctypes.c_void_p).value

    def variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self.library, f"mock_{name}")

    def teach(self, source, binary):
        """Lets the mock run `binary`, by interpreting the source that it was built from."""
        text = IrBuilder().build(source, device_for("cuda:interpreter")).code.decode()
        kinds = re.findall(r"%\w+: ([^ ,)]+)", parse(text).text)
        self.kernels.append((binary, InterpretedKernel(text), kinds))

    def _load(self, image, name):
        for position, (binary, _, _) in enumerate(self.kernels):
            chunks = range(0, len(binary.code), 64)
            if name.decode() == binary.facts["entry"] and all(
                ctypes.string_at(image + at, len(part := binary.code[at : at + 64])) == part
                for at in chunks
            ):
                return position
        return -1

    def _launch(self, position, config, parameters):
        try:
            binary, kernel, kinds = self.kernels[position]
            config = CUlaunchConfig.from_buffer_copy(config[0])
            self.launches.append(config)
            assert config.blockDimX == binary.facts["threads"]
            assert config.sharedMemBytes == binary.facts["shared"]
            if isinstance(kernel, InterpretedKernel):  # Triton's have two more parameters
                assert [read(parameters[len(kinds) + n], "u8") for n in range(2)] == [0, 0]
            values = [self._value(parameters[n], kind) for n, kind in enumerate(kinds)]
            regions = [AddressRange("memory", 256, 2**48, True)]
            kernel.run(Machine(regions, config.gridDimX), values)
        except BaseException as error:
            self.errors.append(error)
            return 719
        return 0

    def _value(self, address, kind):
        if not kind.startswith("!tt.tensordesc"):
            return read(address, SCALARS.get(kind, np.int64))
        assert address % 128 == 0
        found = read(address, MAP)
        self.maps.append(found)
        rank = found["rank"]
        shape, strides = (tuple(found[key][:rank][::-1].tolist()) for key in ("dims", "strides"))
        return TensorMap(int(found["address"]), shape, strides)
