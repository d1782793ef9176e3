"""Launching loaded kernels, with all that can be prepared ahead prepared."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from ctypes import addressof, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.library import Constant, CUlaunchAttribute, CUlaunchConfig
from einsmith.backends.cuda.signature import SCRATCH_POINTERS
from einsmith.backends.cuda.tensor_maps import TensorMaps
from einsmith.backends.driver import Launch
from einsmith.codegen.arguments import FAULT_BYTES, scalar_type
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.source import DRAINS, SETTLED, Descriptor, Settled, Source
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from einsmith.ir.expr import Param, Sym, Tensor
from einsmith.ir.walk import value_of

_SLOT = 8
_FORMATS = {BOOL: "?7x", INT32: "i4x", INT64: "q", FLOAT32: "f4x", FLOAT64: "d"}
"""How `struct` fills a slot. A kernel reads a bool as an int32."""
_MOST_BLOCKS = 2**31 - 1
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
"""Halfway from the largest float32 to the next power of two."""


@dataclass(frozen=True)
class LoadedKernel:
    source: Source
    facts: Mapping[str, Any]
    function: int


class LinkedKernels:
    def __init__(
        self,
        context: CudaContext,
        kernels: Sequence[LoadedKernel],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> None:
        self.context, self.kernels = context, tuple(kernels)
        self.slots = {key: slot for slot, key in enumerate([*tensors, *params])}
        """The place of each tensor's address and each scalar in a frame's values."""
        self.size = _SLOT * (len(tensors) + len(params))
        formats = (_FORMATS[param.dtype] for param in params)
        self._pack = struct.Struct("=" + "Q" * len(tensors) + "".join(formats)).pack_into
        self._narrow = {self.slots[p] for p in params if p.dtype is FLOAT32}
        self._launch = context.library.untyped("cuLaunchKernelEx")
        self._get_current = context.library.untyped("cuCtxGetCurrent")

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        sizes = dict(sizes)
        context, pack = self.context, self._pack
        start, get_current, ours = self._launch, self._get_current, context.handle
        idle = [_Frame(self, sizes)]  # a call takes a frame for itself, so threads need no lock

        def launch(stream: int, faults: int, *values: Any) -> None:
            try:
                frame = idle.pop()
            except IndexError:
                frame = _Frame(self, sizes)
            get_current(frame.current_pointer)
            if frame.current.value != ours:
                idle.append(frame)
                with context.current():
                    return launch(stream, faults, *values)
            try:
                pack(frame.values, 0, *values)
            except OverflowError:
                pack(frame.values, 0, *self._rounded(values))
            if stream != frame.stream or faults != frame.faults:
                frame.aim(stream, faults)
            for use in frame.maps:
                if values[use.slot] != use.address:
                    use.move(values[use.slot])
            for config, function, parameters, name in frame.launches:
                if status := start(config, function, parameters, None):
                    raise context.library.error(status, f"launching {name}")
            idle.append(frame)
            return None

        return launch

    def _rounded(self, values: Sequence[Any]) -> list[Any]:
        """`struct` refuses a number that float32 would round to infinity."""
        return [
            math.copysign(math.inf, value)
            if slot in self._narrow and abs(value) >= _FLOAT32_OVERFLOW
            else value
            for slot, value in enumerate(values)
        ]


@dataclass(slots=True)
class _MapUse:
    """A kernel parameter that points at the map for the address in one of a frame's slots."""

    maps: TensorMaps
    slot: int
    parameters: Any
    position: int
    address: int = -1
    storage: object = None

    def move(self, address: int) -> None:
        self.parameters[self.position], self.storage = self.maps.at(address)
        self.address = address


class _Frame:
    """The parameters of every launch. One thread uses it at a time, and the driver copies them."""

    def __init__(self, linked: LinkedKernels, sizes: Mapping[str, int]) -> None:
        self.values = bytearray(linked.size + _SLOT)  # never empty, so it has an address
        self.current = c_void_p()
        self.current_pointer = ctypes.byref(self.current)
        self.stream = self.faults = -1
        self.maps: list[_MapUse] = []
        self.launches: list[tuple[Any, Any, Any, str]] = []
        self._aimed: list[tuple[CUlaunchConfig, c_uint64, int]] = []
        self._kept: list[Any] = []
        self._start = self._keep(c_uint64.from_buffer(self.values))
        for position, kernel in enumerate(linked.kernels):
            name, blocks = kernel.source.name, value_of(kernel.source.blocks, sizes)
            if blocks > _MOST_BLOCKS:
                raise ResourceError(f"{name} needs {blocks} blocks; the limit is {_MOST_BLOCKS}")
            if blocks > 0:
                is_early = any(isinstance(each, Settled) for each in kernel.source.arguments)
                overlaps = kernel.facts["overlaps"] and not (is_early and DRAINS in sizes)
                config, fault = self._config(kernel.facts, blocks, overlaps), c_uint64()
                parameters = ctypes.byref(self._parameters(linked, kernel, sizes, fault))
                function = c_void_p.from_param(kernel.function)
                self._aimed.append((config, fault, FAULT_BYTES * position))
                self.launches.append((ctypes.byref(config), function, parameters, name))

    def aim(self, stream: int, faults: int) -> None:
        for config, fault, offset in self._aimed:
            config.hStream = stream
            fault.value = faults + offset
        self.stream, self.faults = stream, faults

    def _keep(self, value: Any) -> int:
        self._kept.append(value)
        return addressof(value)

    def _config(self, facts: Mapping[str, Any], blocks: int, overlaps: bool) -> CUlaunchConfig:
        config = CUlaunchConfig(blocks, 1, 1, facts["threads"], 1, 1, facts["shared"])
        if overlaps:
            early = CUlaunchAttribute(
                Constant.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value[0] = 1
            config.attrs, config.numAttrs = self._keep(early), 1
        return config

    def _parameters(
        self, linked: LinkedKernels, kernel: LoadedKernel, sizes: Mapping[str, int], fault: c_uint64
    ) -> Any:
        """The address of each parameter's value."""
        places: list[int] = []
        is_triton = kernel.source.language == "triton"
        described: list[tuple[TensorMaps, int, int]] = []
        for argument in kernel.source.arguments:
            match argument:
                case Tensor(name):
                    places.append(self._start + _SLOT * linked.slots[name])
                case Param():
                    places.append(self._start + _SLOT * linked.slots[argument])
                case Sym(name):
                    kind = c_int32 if scalar_type(argument) is INT32 else c_int64
                    places.append(self._keep(kind(sizes[name])))
                case Settled():
                    places.append(self._keep(c_int32(sizes.get(SETTLED, 0))))
                case Descriptor(tensor):
                    facts = kernel.facts["maps"][len(described)]
                    maps = TensorMaps(linked.context, argument, facts, sizes)
                    described.append((maps, linked.slots[tensor.name], len(places)))
                    places.append(0)
                    if is_triton:
                        places += [self._keep(c_int32(extent)) for extent in maps.shape]
                        places += [self._keep(c_int64(stride)) for stride in maps.strides]
                case _:
                    places.append(addressof(fault))
        places += [self._keep(c_uint64())] * SCRATCH_POINTERS * is_triton
        parameters = (c_void_p * len(places))(*places)
        self.maps += [_MapUse(maps, slot, parameters, at) for maps, slot, at in described]
        return parameters
