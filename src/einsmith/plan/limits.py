"""What a device's profile rules out: element types, and kernels that take too many tensors."""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.ir.walk import walk


def require_types(program: Program, device: Device) -> None:
    if not device.refused:
        return
    uses = [(tensor.name, tensor.dtype) for tensor in program.inputs]
    for statement in program.statements:
        values = (node.dtype for node in walk(*statement.expressions) if not node.is_index)
        uses += [(statement.tensor.name, dtype) for dtype in (statement.tensor.dtype, *values)]
    for name, dtype in uses:
        if dtype.label in device.refused:
            raise TargetError(
                f"{name} needs {dtype}, which {device.name} lacks;"
                " use a narrower type, or another target"
            )


def has_64_bit_atomics(device: Device) -> bool:
    """Only shaders are ever without them: OpenCL C asks for the extension where it needs it."""
    return device.target not in ("webgpu", "hlsl") or "int64_atomics" in device.features


def takes_all(device: Device, tensors: Iterable[Tensor]) -> bool:
    """Whether one kernel may take these tensors."""
    return not device.max_buffers or len({tensor.name for tensor in tensors}) <= device.max_buffers
