"""Tensors on the device: their storage, and copies to and from the host.

A storage's pointer is a driver's address, which only our kernels may follow. PyTorch has no
allocator for it, so the storage's Python object holds the memory.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from einsmith.api.pytorch import place_of
from einsmith.backends.buffers import BufferDriver
from einsmith.backends.driver import Memory
from einsmith.backends.registry import driver_for
from einsmith.errors import TargetError
from einsmith.runtime.error_flags import synchronize_device
from einsmith.runtime.pool import MemoryPool

aten = torch.ops.aten
_KEPT_BYTES = 2 << 30
_LEAST_BYTES = 256
_DLPACK_EXTENSION = 12
_SPARSE, _MANY_BYTES = 4, 1 << 20
"""A large view that fills under a quarter of its span is made dense before it is read."""

pools: dict[int, MemoryPool] = {}
"""By PyTorch's index, those of the devices in use."""


@cache
def cpu_kernel(op: OpOverload) -> Any:
    """ATen's own, for the operators that touch only a tensor's metadata."""
    kernel = torch.library.get_kernel(op, "CPU")
    return partial(kernel.call_boxed, DispatchKeySet(DispatchKey.CPU))


def pool_of(device: torch.device) -> MemoryPool:
    if device.index not in pools:
        place = place_of(device)
        pools.setdefault(device.index, MemoryPool(driver_for(place.kind, place.index), _KEPT_BYTES))
    return pools[device.index]


def new_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    pool, driver = pool_of(device), _driver(device)
    if size > driver.largest_tensor:
        raise torch.OutOfMemoryError(
            f"a tensor of {size:,} bytes is too large for {driver.device.name},"
            f" whose limit for one tensor is {driver.largest_tensor:,}"
        )
    step = max(_LEAST_BYTES, 1 << max(size.bit_length() - 4, 0))  # so that near sizes share blocks
    try:
        block = pool.take(min(-(-max(size, 1) // step) * step, driver.largest_tensor))
    except TargetError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    make: Any = torch._C._construct_storage_from_data_pointer
    storage = make(block.memory.address, device, size)
    storage._einsmith_block = block
    return storage  # type: ignore[no-any-return]


@cache
def _prototype(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor to copy the metadata of. Only DLPack makes one with any device index."""
    capsule = np.zeros(1, np.uint8).__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # A DLTensor starts with its data's address, its device's type and its device's index.
    place = pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(place)[:] = [_DLPACK_EXTENSION, device.index]
    with torch.inference_mode(False), torch._C._DisableTorchDispatch(), torch.no_grad():
        made = torch.utils.dlpack.from_dlpack(capsule)
        return cpu_kernel(aten.as_strided.default)(made, [0], [1]).view(dtype)  # type: ignore[no-any-return]


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        torch.empty_strided(shape, strides, device="meta")  # which raises PyTorch's own error
    tensor: torch.Tensor = cpu_kernel(aten.as_strided.default)(_prototype(device, dtype), [0], [1])
    storage = new_storage(_span(shape, strides) * dtype.itemsize, device)
    cpu_kernel(aten.set_.source_Storage_storage_offset)(tensor, storage, 0, shape, strides)
    return tensor


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


def resize_(tensor: torch.Tensor, shape: Sequence[int], **options: Any) -> torch.Tensor:
    """A tensor that outgrows its storage gets a new one, which its views do not share."""
    count, old = torch.empty(shape, device="meta").numel(), tensor.untyped_storage()
    size = (int(tensor.storage_offset()) + count) * tensor.element_size()
    if count and size > old.nbytes() and tuple(shape) != tensor.shape:
        storage = new_storage(size, tensor.device)
        if old.nbytes():
            _bytes_of(storage)[: old.nbytes()] = _bytes_of(old)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        cpu_kernel(aten.set_.source_Storage_storage_offset)(tensor, storage, *layout)
    with torch._C._DisableTorchDispatch():
        cpu_kernel(aten.resize_.default)(tensor, shape, **options)
    return tensor


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _driver(device: torch.device) -> BufferDriver:
    driver = pool_of(device).driver
    assert isinstance(driver, BufferDriver)
    return driver


def _location(tensor: torch.Tensor) -> tuple[Memory, int, int]:
    """Its allocation, and the offset and the length of its span there. It is not empty."""
    size = _span(tensor.shape, tensor.stride()) * tensor.element_size()
    return *_driver(tensor.device).locate(tensor.data_ptr(), 0, size), size


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with its values. It waits for the device, and raises for a bad index."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    memory, offset, size = _location(tensor)
    if size > max(_MANY_BYTES, _SPARSE * tensor.nbytes) and not tensor.is_complex():
        return to_host(tensor.contiguous())
    synchronize_device(_driver(tensor.device))
    flat = torch.from_numpy(memory.read(offset, size)).view(tensor.dtype)
    return _with_bits_of(tensor, flat.as_strided(tensor.shape, tensor.stride()))


def from_host(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copies a CPU tensor into `tensor`, converting and broadcasting as `copy_` does."""
    if not tensor.numel():
        values.expand(tensor.shape)  # which raises if the shapes do not fit
        return
    memory, offset, size = _location(tensor)
    if aten.is_non_overlapping_and_dense(tensor):
        flat = torch.empty(size, dtype=torch.uint8, device="cpu")
    else:  # what lies between its elements must stay
        flat = torch.from_numpy(memory.read(offset, size))
    host = flat.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    _with_bits_of(tensor, host).copy_(values)
    memory.write(flat.numpy(), offset)


def _with_bits_of(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host
