"""Builds and runs kernels written directly in the tile IR."""

import ctypes
import mmap

import numpy as np
import pytest

from einsmith.devices.profiles import load_profile
from einsmith.ir.build import TRUE, const
from einsmith.ir.dtypes import DTYPES
from einsmith.ir.expr import Axis, Param, Tensor, as_expr
from einsmith.lower.schedule import Schedule
from einsmith.lower.tile import Kernel, Load
from einsmith.targets.cpu.build import CBuilder
from einsmith.targets.cpu.detect import host_device, host_family
from einsmith.targets.cpu.driver import CpuDriver
from einsmith.targets.cpu.emit import emit

HOST = host_device()
DEVICES = [HOST] if host_family() != "x86_64" else [HOST, load_profile("cpu", "x86_64")]
each_device = pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)


def tensor(name, array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    alignment = array.itemsize if array.flags.aligned else 1
    return Tensor(name, DTYPES[array.dtype.name], array.shape, strides, alignment)


def load(source, *indices, mask=TRUE, other=0):
    return Load(source, tuple(map(as_expr, indices)), mask, const(other, source.dtype))


def kernel(*body, block=None, faults=(), **schedule):
    return Kernel("test", block or Axis("block", 1), body, Schedule("map", **schedule), faults)


def link(made, names, device=HOST, sizes=None):
    source = emit(made, device)
    params = [argument for argument in source.arguments if isinstance(argument, Param)]
    binary = CBuilder().build(source, device)
    return CpuDriver().link([(source, binary)], names, params).bind(sizes or {})


def run(made, arrays, device=HOST, sizes=None, scalars=()):
    """Runs the kernel on `arrays`, by name, and gives its fault word."""
    fault = np.zeros(1, np.int32)
    addresses = [array.ctypes.data for array in arrays.values()]
    link(made, list(arrays), device, sizes)(0, fault.ctypes.data, *addresses, *scalars)
    return int(fault[0])


def fenced(array, at_end=True):
    """A copy of `array` that touches an unreadable page, so that any overrun crashes."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
