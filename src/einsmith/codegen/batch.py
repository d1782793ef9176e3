"""The launches of a kernel that runs on several sets of tensors."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.emitter import Emitter
from einsmith.codegen.source import Argument, Descriptor, Source
from einsmith.devices.device import Device
from einsmith.ir.expr import Tensor
from einsmith.lower.copies import batched_kernel, copy_of
from einsmith.lower.tile import Kernel

_MOST_ADDRESSES = 448
"""A GPU kernel's parameters may take 4 KB, and its scalars need some of that."""


def emit_batch(emitter: Emitter, kernel: Kernel, device: Device, copies: int) -> list[Source]:
    """One launch if the emitter can choose among addresses, and otherwise one for each copy."""
    fits = len(kernel.tensors) * copies <= _MOST_ADDRESSES and not kernel.schedule.resident
    if fits and emitter.takes_batch and emitter.takes_batch(kernel):
        return [emitter.emit(batched_kernel(kernel, copies), device)]
    source = emitter.emit(kernel, device)
    return [
        replace(
            source,
            arguments=tuple(_argument(each, copy) for each in source.arguments),
            written=tuple(copy_of(each, copy) for each in source.written),
        )
        for copy in range(copies)
    ]


def _argument(argument: Argument, copy: int) -> Argument:
    if isinstance(argument, Descriptor):
        return replace(argument, tensor=copy_of(argument.tensor, copy))
    return copy_of(argument, copy) if isinstance(argument, Tensor) else argument
