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
from einsmith.graph.launches import (
    Binder,
    InputElement,
    ParamSource,
    PlanSymbols,
    Use,
    plan_launches,
    tensor_of,
)
from einsmith.graph.sizes import Dim, Formula
from einsmith.ir.expr import Size, Tensor
from einsmith.runtime.bind_plan import PlanFunction, PlanWriter
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.launch_plan import BufferKind, LaunchPlan
from einsmith.runtime.layout import ALIGNMENT, Sizes, concrete, known, values_of
from einsmith.runtime.segments import cut_segments
from einsmith.torch.compile.cuda_graphs import TorchGraphCapture
from einsmith.torch.compile.regions import Region

Tensors = Sequence[torch.Tensor]

_GPU_SLACK, _HOST_SLACK = 4 << 20, 128 << 20
"""Bytes that are not worth a segment. On the host, fresh memory costs page faults."""

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


class RegionPlan:
    """A region's launches. Other sizes cost little, since a growing cache has new ones each step.

    One that `frees` runs in segments, which drop each tensor after its last use. They are cut for
    the sizes of `binder`, and serve no others.
    """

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
        device, graph, seen = region.device, region.graph, region.seen
        place, self._symbols = place_of(device), PlanSymbols(binder)
        size: Callable[[Dim], Size] = binder.size if frees else self._symbols.size
        inputs = {b: tensor_of(f"x{at}", seen[b], size) for at, b in enumerate(graph.inputs)}
        outputs = {b: tensor_of(f"y{at}", seen[b], size) for at, b in enumerate(graph.outputs)}
        plan, self._sources = plan_launches(inputs, outputs, uses, size, graph.constants)
        self.updated = [at for at, buffer in enumerate(inputs) if buffer in graph.updated]
        self.inputs, self.outputs = [*inputs.values()], plan.numbers(BufferKind.OUTPUT)
        self.masks = [tensor.alignment - 1 for tensor in self.inputs]
        self.error_flags = error_flags
        self._strides: dict[tuple[Size, ...], int] = {}
        self._kinds = [self._strides.setdefault(t.strides, len(self._strides)) for t in self.inputs]
        is_steady = not any(map(callable, self._sources))  # random numbers differ at each call
        captures = replays and is_steady and device.type == "cuda"

        def writer(plan: LaunchPlan) -> PlanWriter:
            capture = TorchGraphCapture(device) if captures else None
            hooks = replace(array_hooks(PYTORCH, place), adopt=None, capture=capture)
            return PlanWriter(plan, driver, hooks, error_flags, self._symbols.at(binder))

        segments = cut_segments(plan, _HOST_SLACK if place == HOST else _GPU_SLACK) if frees else []
        self.segments = [(each, writer(each.plan).bind({})) for each in segments if segments[1:]]
        self._writer = None if self.segments else writer(plan)

    def bind(self, binder: Binder) -> Runner:
        sizes = self._symbols.at(binder)
        strides = [values_of(each, sizes) for each in self._strides]
        readers = {source: _reader(source, binder) for source in dict.fromkeys(self._sources)}
        return Runner(
            self,
            sizes,
            [strides[kind] for kind in self._kinds],
            [readers[source] for source in self._sources],
            self._writer.bind(sizes) if self._writer else None,
        )


class Runner:
    """A region's plan at one set of sizes."""

    def __init__(
        self,
        plan: RegionPlan,
        sizes: Sizes,
        strides: list[tuple[int, ...]],
        readers: Sequence[Callable[[Tensors], Any]],
        run: PlanFunction | None,
    ) -> None:
        self._plan, self._sizes, self._strides = plan, sizes, strides
        self._readers, self._run = readers, run
        self._error_flags, self._masks = plan.error_flags, plan.masks

    def __call__(self, given: list[torch.Tensor]) -> Tensors:
        """It may empty the list."""
        if self._error_flags.pending:
            self._error_flags.check()
        arguments: list[Any] = [*map(_address, given)]
        is_aligned = math.gcd(ALIGNMENT, *arguments) == ALIGNMENT  # the quick way, for most calls
        is_aligned = is_aligned or not any(map(int.__and__, arguments, self._masks))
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
        for segment, run in self._plan.segments:
            arguments = [_address(held[number]) for number in segment.inputs]
            arguments += [params[number] for number in segment.params]
            held.update(zip(segment.outputs, run(*arguments), strict=True))
            for number in segment.expired:
                del held[number]
        return [held[number] for number in self._plan.outputs]

    def _run_on_copies(self, given: Tensors) -> Tensors:
        copies = [*map(_conformed, given, (concrete(t, self._sizes) for t in self._plan.inputs))]
        try:
            if self._run is None:
                return self._run_segments([*copies])
            return self._run(*map(_address, copies), *(read(copies) for read in self._readers))
        finally:
            for at in self._plan.updated:
                if copies[at] is not given[at]:
                    given[at].data.copy_(copies[at])


def _reader(source: ParamSource, binder: Binder) -> Callable[[Tensors], Any]:
    if isinstance(source, InputElement):
        return partial(_item, source.input, binder.size(source.offset))
    if isinstance(source, Formula):
        value = source.at(binder.values)
        return lambda _: value
    return lambda _: source()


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
