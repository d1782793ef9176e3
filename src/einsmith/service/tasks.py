"""From a request of either protocol to a tuning, and to the source that its client expects."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from einsmith.api.op import op as make_op
from einsmith.api.options import suggestion
from einsmith.api.spec import Spec
from einsmith.api.tuning import Tuning
from einsmith.api.variant import Variant
from einsmith.backends.registry import device_for
from einsmith.compat import saved
from einsmith.compat.backends import backend_for
from einsmith.compat.compute import read_compute
from einsmith.devices.device import Device
from einsmith.errors import ShapeError, TargetError
from einsmith.ir.expr import Tensor
from einsmith.runtime.layout import concrete, known, span
from einsmith.runtime.signature import Signature
from einsmith.service.errors import OverLimit
from einsmith.service.models import AntaresRequest, JobRequest, Limits, Request, TensorSpec


@dataclass(frozen=True)
class TuningTask:
    tuning: Tuning
    program: str
    """As the client wrote it."""
    render: Callable[[Device, str], str]
    """The source for a device and a config."""
    start: Sequence[str] = ()
    preselected: bool = False
    stand_in: str | None = None
    """Where only source is asked for, the target to make it for if no device matches."""


def read_task(request: Request, limits: Limits) -> TuningTask:
    """Nothing is built or run, and no tensor is made."""
    order = _from_antares(request) if isinstance(request, AntaresRequest) else _from_json(request)
    check_size(order.tuning.call.tensors, {}, limits)
    return order


def check_size(tensors: Sequence[Tensor], sizes: Mapping[str, int], limits: Limits) -> None:
    total = 0
    for tensor in {tensor.name: concrete(tensor, sizes) for tensor in tensors}.values():
        dense = math.prod(known(tensor.shape)) * tensor.dtype.itemsize
        total += max(dense, span(tensor)[1])
    if total > limits.tensor_bytes:
        raise OverLimit(
            f"the tensors take {total:,} bytes, and this service's limit is {limits.tensor_bytes:,}"
        )


def _from_antares(request: AntaresRequest) -> TuningTask:
    compute, backend = read_compute(request.program), backend_for(request.backend)

    def render(device: Device, config: str) -> str:
        with suppress(TargetError):
            if device_for(backend.target) == device:
                return saved.render(compute, backend, config)
        return saved.render(compute, backend.on(device.arch), config)

    tuning = compute.op(backend)._tuning(compute.inputs)
    stand_in = backend.on(backend.stand_in).target if backend.stand_in else backend.target
    return TuningTask(tuning, compute.text, render, stand_in=None if request.trials else stand_in)


def _from_json(request: JobRequest) -> TuningTask:
    op = make_op(
        request.program,
        inputs=request.input_order,
        outputs=request.outputs,
        target=request.target,
        dynamic=request.dynamic,
        providers=request.providers,
        precision=request.precision,
        deterministic=request.deterministic,
        dialect=request.dialect,
    )
    tensors = {name: each for name, each in request.inputs.items() if isinstance(each, TensorSpec)}
    for name, value in request.inputs.items():
        if name not in op.inputs:
            raise ShapeError(f"there is no argument {name!r}; {suggestion(name, op.inputs)}")
        is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
        if name not in tensors and not is_number:
            raise ShapeError(
                f'{name} must be a number, or a tensor such as {{"dtype": "float32", "shape": [8]}}'
            )
    tuning = op._tuning(request.inputs | _specs(tensors), out=_specs(request.out) or None)
    call = replace(
        tuning.call,
        inputs=_aligned(tuning.call.inputs, tensors),
        given=_aligned(tuning.call.given, request.out),
    )
    data = {t.name: _decoded(t, text) for t in call.inputs if (text := tensors[t.name].data)}
    drawn = tuning.samples

    def samples(signature: Signature) -> dict[str, Any]:
        return {**drawn(signature), **data}

    tuning = replace(tuning, call=call, samples=samples)
    render = partial(_plain_source, tuning)
    return TuningTask(tuning, request.program, render, request.start, request.preselected)


def _specs(tensors: Mapping[str, TensorSpec]) -> dict[str, Spec]:
    return {name: Spec(each.dtype, each.shape, each.strides) for name, each in tensors.items()}


def _aligned(tensors: Sequence[Tensor], specs: Mapping[str, TensorSpec]) -> tuple[Tensor, ...]:
    return tuple(
        replace(tensor, alignment=max(specs[tensor.name].alignment, tensor.dtype.itemsize))
        for tensor in tensors
    )


def _decoded(tensor: Tensor, text: str) -> Any:
    if tensor.dtype.is_float:
        raise ShapeError(f"{tensor.name} holds floats, which are always random: leave out data")
    try:
        raw = base64.b64decode(text, validate=True)
        array = np.frombuffer(raw, tensor.dtype.numpy).reshape(known(tensor.shape))
    except ValueError as error:
        raise ShapeError(f"the data of {tensor.name} does not fit it: {error}") from None
    return array.view(np.uint8) != 0 if array.dtype == bool else array


def _plain_source(tuning: Tuning, device: Device, config: str) -> str:
    family = replace(tuning, options=replace(tuning.options, config=config)).family(device)
    _, source_module = Variant(family.context, family.declared(tuning.call)).plan
    return "\n\n".join(launch.text for launch in source_module.launches)
