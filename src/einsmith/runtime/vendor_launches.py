"""Running a launch list in which calls of the vendor library stand between our kernels."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch

from einsmith.backends.driver import Binary, Driver, Launch, Linked
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.codegen.source import Source
from einsmith.errors import TargetError
from einsmith.ir.expr import Param
from einsmith.ir.walk import value_of
from einsmith.runtime.artifact import VENDOR_LANGUAGE
from einsmith.runtime.aten import OPERATORS
from einsmith.runtime.layout import ALIGNMENT, Sizes, concrete, is_dense, known, values_of
from einsmith.runtime.vendor import VendorCall, VendorView

_KEPT_VIEWS = 256


class VendorLaunches:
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
                self._steps.append((driver.link(run, tensors, params), position * FAULT_BYTES))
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

        kind = device.type

        def run(stream: int, flags: int, arguments: list[Any]) -> dict[str, torch.Tensor]:
            moved = {}
            for step in steps:
                if isinstance(step, tuple):
                    step[0](stream, flags and flags + step[1], *arguments)
                elif (result := step.run(arguments)) is not None:
                    moved[step.name] = result
                    arguments[step.slot] = result.data_ptr()
            return moved

        def launch(stream: int, flags: int, *arguments: Any) -> dict[str, torch.Tensor]:
            is_ours = kind == "cpu" or torch.cuda.current_stream(device).cuda_stream == stream
            if is_ours and not torch.is_autocast_enabled(kind):
                return run(stream, flags, [*arguments])
            with ExitStack() as stack:
                stack.enter_context(torch.autocast(kind, enabled=False))
                if not is_ours:
                    stack.enter_context(torch.cuda.stream(_stream(stream, device)))
                return run(stream, flags, [*arguments])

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
        whole = concrete(call.views["out"].tensor, sizes)
        self.name, self.slot = whole.name, order.index(whole.name)
        self._whole = known(whole.shape), known(whole.strides)
        self._may_move = whole.name in movable and is_dense(whole)
        self._operator = OPERATORS[call.operator]
        self._views = [
            (role, order.index(view.tensor.name), _viewer(view, sizes, device))
            for role, view in call.views.items()
        ]
        shapes = {role: values_of(view.shape, sizes) for role, view in call.views.items()}
        # Only the plain products take a sum of nothing, and they must, to add their bias.
        self._is_zero = any(0 in shape for shape in shapes.values()) and "alpha" not in call.options
        self._options = dict(call.options)
        slots = {param.name: order.index(param) for param in call.params}
        self._factors = []
        for name in {"alpha", "beta"} & set(call.options):
            factors = call.options[name]
            self._options[name] = math.prod(each for each in factors if each not in slots)
            self._factors += [(name, slots[each]) for each in factors if each in slots]

    def run(self, arguments: Sequence[Any]) -> torch.Tensor | None:
        given = self._options.copy()
        for role, slot, view_at in self._views:
            given[role] = view_at(arguments[slot])
        for name, slot in self._factors:
            given[name] *= arguments[slot]
        out = given["out"]
        if self._is_zero:
            out.zero_()
            return None
        result = self._operator(**given)
        if result is None:
            return None
        if self._may_move and result.data_ptr() % ALIGNMENT == 0:
            if (result.shape, result.stride()) == self._whole and result.stride() == out.stride():
                return result
            strides = zip(out.shape, out.stride(), result.stride(), strict=True)
            if all(size == 1 or ours == theirs for size, ours, theirs in strides):
                return result.as_strided(*self._whole).detach()  # or it would count as a view
        out.copy_(result)
        return None


def _stream(handle: int, device: torch.device) -> Any:
    if not handle:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)  # type: ignore[no-untyped-call]


def _viewer(view: VendorView, sizes: Sizes, device: torch.device) -> Callable[[int], torch.Tensor]:
    """From a tensor's address to the view, which does not own its memory."""
    dtype, itemsize = getattr(torch, view.tensor.dtype.label), view.tensor.dtype.itemsize
    offset = value_of(view.offset, sizes) * itemsize
    shape, strides = values_of(view.shape, sizes), values_of(view.strides, sizes)
    size = itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))

    @lru_cache(maxsize=_KEPT_VIEWS)
    def view_at(address: int) -> torch.Tensor:
        with torch.inference_mode(False):
            if 0 in shape:
                return torch.empty(shape, dtype=dtype, device=device)
            return _bytes_at(address + offset, size, device).view(dtype).as_strided(shape, strides)

    return view_at


def _bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
