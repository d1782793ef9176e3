"""Running a launch list in which calls of the vendor library stand between our kernels."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch

from einsmith.errors import TargetError
from einsmith.ir.expr import Param
from einsmith.runtime.artifact import VENDOR_LANGUAGE
from einsmith.runtime.aten import OPERATORS
from einsmith.runtime.layout import Sizes, concrete, is_dense, known, value_of, values_of
from einsmith.runtime.vendor import VendorCall
from einsmith.targets.driver import Binary, Driver, Launch, Linked
from einsmith.targets.source import Source

_FAULT_BYTES = 4


class Mixed:
    def __init__(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
        driver: Driver,
    ) -> None:
        self._order = [*tensors, *params]
        self._device = torch.device("cpu")
        if not driver.uses_host_memory:
            if not torch.cuda.is_available():
                raise TargetError("the aten provider needs a build of PyTorch with CUDA")
            self._device = torch.device("cuda", getattr(driver, "index", 0))
        self._steps: list[VendorCall | tuple[Linked, int]] = []
        position = 0
        for is_vendor, group in groupby(kernels, lambda pair: pair[0].language == VENDOR_LANGUAGE):
            run = list(group)
            if is_vendor:
                self._steps += [VendorCall.read(source, binary.code) for source, binary in run]
            else:
                self._steps.append((driver.link(run, tensors, params), position * _FAULT_BYTES))
            position += len(run)

    def bind(self, sizes: Sizes, movable: Collection[str] = ()) -> Launch:
        """Some operators allocate their own result. To save a copy, that takes the place of a
        `movable` tensor, and the launch returns such results by name."""
        device = self._device
        steps = [
            _BoundCall(step, sizes, self._order, device, movable)
            if isinstance(step, VendorCall)
            else (step[0].bind(sizes), step[1])
            for step in self._steps
        ]

        def launch(stream: int, faults: int, *given: Any) -> dict[str, torch.Tensor]:
            arguments, moved = list(given), {}
            with ExitStack() as stack:
                if (
                    device.type == "cuda"
                    and torch.cuda.current_stream(device).cuda_stream != stream
                ):
                    stack.enter_context(torch.cuda.stream(_stream(stream, device)))
                if torch.is_autocast_enabled(device.type):
                    stack.enter_context(torch.autocast(device.type, enabled=False))
                for step in steps:
                    if isinstance(step, tuple):
                        step[0](stream, faults and faults + step[1], *arguments)
                    elif (result := step.run(arguments)) is not None:
                        moved[step.result.name] = result
                        arguments[step.slots["out"]] = result.data_ptr()
            return moved

        return launch


class _BoundCall:
    def __init__(
        self,
        call: VendorCall,
        sizes: Sizes,
        order: Sequence[object],
        device: torch.device,
        movable: Collection[str],
    ) -> None:
        self.result = concrete(call.views["out"].tensor, sizes)
        self.slots = {role: order.index(view.tensor.name) for role, view in call.views.items()}
        self._operator, self._options = OPERATORS[call.operator], call.options
        self._params = {param.name: order.index(param) for param in call.params}
        self._device = device
        self._layouts = {
            role: (
                value_of(view.offset, sizes) * view.tensor.dtype.itemsize,
                getattr(torch, view.tensor.dtype.label),
                values_of(view.shape, sizes),
                values_of(view.strides, sizes),
            )
            for role, view in call.views.items()
        }
        self._may_move = self.result.name in movable and is_dense(self.result)

    def run(self, arguments: Sequence[Any]) -> torch.Tensor | None:
        views = {
            role: _tensor_at(arguments[self.slots[role]] + offset, self._device, *layout)
            for role, (offset, *layout) in self._layouts.items()
        }
        options = dict(self._options)
        for name in {"alpha", "beta"} & set(options):
            options[name] = math.prod(
                float(arguments[self._params[each]]) if isinstance(each, str) else each
                for each in options[name]
            )
        out = views["out"]
        if not out.numel():
            return None
        if not all(view.numel() for view in views.values()) and "alpha" not in options:
            out.zero_()  # a sum of nothing, which only the plain products take
            return None
        result = self._operator(**views, **options)
        if result is None:
            return None
        strides = zip(out.shape, out.stride(), result.stride(), strict=True)
        is_alike = all(size == 1 or ours == theirs for size, ours, theirs in strides)
        if self._may_move and is_alike and result.data_ptr() % 16 == 0:
            # Detached, so that it is not a view, which autograd would not let a caller change.
            return result.as_strided(known(self.result.shape), known(self.result.strides)).detach()
        out.copy_(result)
        return None


def _stream(handle: int, device: torch.device) -> Any:
    if not handle:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=4096)
def _tensor_at(
    address: int,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    """A tensor over memory that it does not own."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    reach = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    size = reach * dtype.itemsize
    with torch.inference_mode(False):
        if device.type == "cpu":
            raw = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        else:
            interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
            raw = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=interface), device=device
            )
        return raw.view(dtype).as_strided(shape, strides)
