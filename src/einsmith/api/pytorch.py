"""PyTorch as an array library. Each private entry point that saves time has a public fallback."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from einsmith.api.library import HOST, Array, Location
from einsmith.api.spec import element_type
from einsmith.errors import ProgramError, ShapeError, TargetError
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Tensor
from einsmith.runtime.arenas import HUGE_BYTES, advise_huge_pages
from einsmith.runtime.layout import ALIGNMENT, alignment_of, known, span

_FAST = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PRIVATE_TYPE, PRIVATE_TARGETS = "einsmith", ("webgpu", "opencl")
"""The type of `einsmith.torch.device`. Its indices take these targets' devices in turn."""


class PyTorch:
    address = staticmethod(torch.Tensor.data_ptr)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def fingerprint(self, array: torch.Tensor) -> tuple[object, ...]:
        try:
            address = array.data_ptr()
            layout = array.dtype, array.shape, array.stride(), address % ALIGNMENT, not address
            return type(array), array.device, array.is_neg(), array.requires_grad, *layout
        except RuntimeError:  # it has no strides or no storage, which `describe` will say
            return ()

    def regular(self, name: str, array: torch.Tensor) -> torch.Tensor:
        return array.resolve_neg() if array.is_neg() else array

    def describe(self, name: str, array: torch.Tensor) -> tuple[Tensor, Location]:
        if array.layout is not torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else str(array.layout).removeprefix("torch.")
            raise ShapeError(f"{name} is a {kind} tensor, and only dense ones are supported")
        dtype, device = element_type(array.dtype, name), array.device
        if device.type not in ("cpu", "cuda", "meta", PRIVATE_TYPE):
            raise TargetError(f"{name} is on {device}, and no target runs there")
        alignment = alignment_of(int(array.storage_offset()) * dtype.itemsize)
        if self.has_data(array):
            alignment = alignment_of(array.data_ptr())
        if alignment < dtype.itemsize and array.numel() and device.type == "cuda":
            raise ShapeError(f"{name} is not aligned to its own element size: pass {name}.clone()")
        tensor = Tensor(name, dtype, tuple(array.shape), array.stride(), alignment)
        return tensor, place_of(device)

    def has_data(self, array: torch.Tensor) -> bool:
        """False for meta and fake tensors, and for wrappers around others."""
        try:
            if array.untyped_storage().device.type == "meta":
                return False
            return bool(array.data_ptr()) or not array.numel()
        except RuntimeError:
            return False

    def guard(self, arrays: Sequence[torch.Tensor]) -> Callable[..., bool]:
        fits = self._layout_guard(arrays)
        if any(array.requires_grad for array in arrays):
            return lambda *values: not torch.is_grad_enabled() and fits(*values)
        return fits

    def _layout_guard(self, arrays: Sequence[torch.Tensor]) -> Callable[..., bool]:
        try:
            if len(set(map(id, arrays))) == len(arrays):
                return _native_guard(*arrays)
            each = [_native_guard(array) for array in arrays]  # one guard refuses a repeat
            return lambda *values: all(map(operator.call, each, values))
        except (AttributeError, TypeError):
            marks = [self.fingerprint(array) for array in arrays]
            return lambda *values: (
                marks
                == [isinstance(value, torch.Tensor) and self.fingerprint(value) for value in values]
            )

    def allocator(self, tensor: Tensor, place: Location) -> Callable[[], torch.Tensor]:
        layout = known(tensor.shape), tuple(max(step, 1) for step in known(tensor.strides))
        dtype = torch_type(tensor.dtype)
        # The quick allocator knows only the current device.
        alone = place == HOST or torch.cuda.device_count() == 1
        device = device_at(place)
        quick = getattr(_FAST, f"_empty_strided_{device.type}", None) if alone else None
        allocate: Callable[[], torch.Tensor] = (
            partial(quick, *layout, dtype)
            if quick
            else partial(torch.empty_strided, *layout, dtype=dtype, device=device)
        )
        size = span(tensor)[1]
        if place != HOST or size < HUGE_BYTES:
            return allocate

        def allocate_huge() -> torch.Tensor:
            array = allocate()
            advise_huge_pages(array.data_ptr(), size)
            return array

        return allocate_huge

    def stream(self, place: Location) -> Callable[[], int]:
        if place == HOST or place.kind in PRIVATE_TARGETS:
            return int
        if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return partial(raw, place.index)
        return lambda: torch.cuda.current_stream(place.index).cuda_stream

    def will_write(self, name: str, array: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(array)

    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().clone()

    def assign(self, array: torch.Tensor, values: torch.Tensor) -> None:
        array.copy_(values)

    def to_numpy(self, array: torch.Tensor) -> Array:
        dtype = element_type(array.dtype, "a tensor")
        bits = array.detach().resolve_neg().view(_BITS[dtype.itemsize])
        return bits.cpu().numpy().view(dtype.numpy)


PYTORCH = PyTorch()


def place_of(device: torch.device) -> Location:
    """A build of PyTorch for ROCm calls AMD's GPUs cuda too."""
    if device.type == PRIVATE_TYPE:
        index, target = divmod(device.index or 0, len(PRIVATE_TARGETS))
        return Location(PRIVATE_TARGETS[target], index)
    if device.type != "cuda":
        return HOST
    return Location("rocm" if torch.version.hip else "cuda", device.index)


def device_at(place: Location) -> torch.device:
    if place.kind in PRIVATE_TARGETS:
        index = place.index * len(PRIVATE_TARGETS) + PRIVATE_TARGETS.index(place.kind)
        return torch.device(PRIVATE_TYPE, index)
    return torch.device("cpu") if place == HOST else torch.device("cuda", place.index)


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.label)
    return found


def from_numpy(array: Array) -> torch.Tensor:
    dtype = element_type(array.dtype, "an array")
    return torch.from_numpy(array.view(np.dtype(f"i{dtype.itemsize}"))).view(torch_type(dtype))


def records_gradients(values: Sequence[object]) -> bool:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_traced(values: Sequence[object]) -> bool:
    """Whether a tracer, or a tensor that stands in for another, would miss a direct launch."""
    plain = torch.Tensor.__torch_dispatch__
    stand_ins = (getattr(type(value), "__torch_dispatch__", plain) is not plain for value in values)
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or any(stand_ins):
        return True
    return any(isinstance(value, torch.Tensor) and value.is_meta for value in values)


def is_wrapped(value: object) -> bool:
    """Whether it is a tensor of one of `torch.func`'s transforms, which may have ended."""
    functorch = torch._C._functorch
    return isinstance(value, torch.Tensor) and functorch.is_functorch_wrapped_tensor(value)


def is_transformed(values: Sequence[object]) -> bool:
    """Whether any is wrapped, or has a tangent."""
    unpack: Callable[[torch.Tensor], Any] = forward_ad.unpack_dual
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return any(is_wrapped(each) or unpack(each).tangent is not None for each in tensors)


def refuse_tangents(values: Sequence[object]) -> None:
    unpack: Callable[[torch.Tensor], Any] = forward_ad.unpack_dual
    for value in values:
        if isinstance(value, torch.Tensor) and unpack(value).tangent is not None:
            raise ProgramError("this function has no forward-mode derivative: use backward mode")


def _native_guard(*arrays: torch.Tensor) -> Callable[..., bool]:
    """Checks class, type, device, sizes, strides and the lazy bits, all in one native call."""
    guards: Any = _FAST
    check: Callable[..., bool] = guards.TensorGuards(
        *arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check
