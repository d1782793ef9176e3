"""Runs a region's launch plan on PyTorch's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from einsmith.api.library import HOST, array_hooks
from einsmith.api.pytorch import PYTORCH, place_of
from einsmith.backends.driver import Driver
from einsmith.graph.launches import Binder, InputElement, ParamSource, Use, plan_launches
from einsmith.ir.expr import Tensor
from einsmith.runtime.bind_plan import PlanFunction, bind_plan
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.layout import known
from einsmith.runtime.segments import cut_segments
from einsmith.torch.compile.cuda_graphs import TorchGraphCapture
from einsmith.torch.compile.regions import Region

Tensors = Sequence[torch.Tensor]

_GPU_SLACK, _HOST_SLACK = 4 << 20, 128 << 20
"""Bytes that are not worth a segment. On the host, fresh memory costs page faults."""

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


class Runner:
    """One that `frees` runs its plan in segments, and drops each tensor after its last use."""

    def __init__(
        self,
        region: Region,
        uses: Sequence[Use],
        binder: Binder,
        driver: Driver,
        error_flags: ErrorFlags,
        *,
        replays: bool,
        frees: bool,
    ) -> None:
        device, graph = region.device, region.graph
        place = place_of(device)
        inputs = {b: binder.tensor(f"x{at}", region.seen[b]) for at, b in enumerate(graph.inputs)}
        outputs = {b: binder.tensor(f"y{at}", region.seen[b]) for at, b in enumerate(graph.outputs)}
        plan, sources = plan_launches(inputs, outputs, uses, binder, graph.constants)
        self._updated = [at for at, buffer in enumerate(inputs) if buffer in graph.updated]
        self._inputs = [*inputs.values()]
        self._strides = [tensor.strides for tensor in self._inputs]
        self._masks = [tensor.alignment - 1 for tensor in self._inputs]
        self._readers = [*map(_reader, sources)]
        self._error_flags = error_flags
        is_steady = not any(map(callable, sources))  # random numbers differ at each call
        captures = replays and is_steady and place != HOST

        def bound(plan: LaunchPlan) -> PlanFunction:
            capture = TorchGraphCapture(device) if captures else None
            hooks = replace(array_hooks(PYTORCH, place), adopt=None, capture=capture)
            return bind_plan(plan, driver, hooks, error_flags)

        segments = cut_segments(plan, _HOST_SLACK if place == HOST else _GPU_SLACK) if frees else []
        self._segments = [(each, bound(each.plan)) for each in segments if len(segments) > 1]
        self._run = None if self._segments else bound(plan)
        self._outputs = plan.numbers(BufferKind.OUTPUT)

    def __call__(self, given: list[torch.Tensor]) -> Tensors:
        """It may empty the list."""
        if self._error_flags.pending:
            self._error_flags.check()
        arguments: list[Any] = [*map(_address, given)]
        is_aligned = not any(map(int.__and__, arguments, self._masks))
        if not is_aligned or [*map(_strides, given)] != self._strides:
            return self._run_on_copies(given)
        if self._run is None:
            return self._run_segments(given)
        for read in self._readers:
            arguments.append(read(given))
        return self._run(*arguments)

    def _run_segments(self, given: list[torch.Tensor]) -> Tensors:
        params, held = [read(given) for read in self._readers], dict(enumerate(given))
        given.clear()
        for segment, run in self._segments:
            arguments = [_address(held[number]) for number in segment.inputs]
            arguments += [params[number] for number in segment.params]
            held.update(zip(segment.outputs, run(*arguments), strict=True))
            for number in segment.expired:
                del held[number]
        return [held[number] for number in self._outputs]

    def _run_on_copies(self, given: Tensors) -> Tensors:
        copies = [*map(_conformed, given, self._inputs)]
        try:
            if self._run is None:
                return self._run_segments([*copies])
            return self._run(*map(_address, copies), *(read(copies) for read in self._readers))
        finally:
            for at in self._updated:
                if copies[at] is not given[at]:
                    given[at].data.copy_(copies[at])


def _reader(source: ParamSource) -> Callable[[Tensors], Any]:
    return partial(_item, *source) if isinstance(source, InputElement) else lambda _: source()


def _item(position: int, offset: int, tensors: Tensors) -> Any:
    tensor = tensors[position]
    return tensor.as_strided((), (), tensor.storage_offset() + offset).item()


def _conformed(tensor: torch.Tensor, wanted: Tensor) -> torch.Tensor:
    """An ATen kernel may lay its result out otherwise than tracing foresaw."""
    shape, strides = tuple(tensor.shape), known(wanted.strides)
    steps = zip(shape, tensor.stride(), strides, strict=True)
    is_alike = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    if not math.prod(shape) or (is_alike and tensor.data_ptr() % wanted.alignment == 0):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy
