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
from einsmith.runtime.bind_plan import bind_plan
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.layout import known
from einsmith.torch.compile.cuda_graphs import TorchGraphCapture
from einsmith.torch.compile.regions import Region

Tensors = Sequence[torch.Tensor]

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


class Runner:
    def __init__(
        self,
        region: Region,
        uses: Sequence[Use],
        binder: Binder,
        driver: Driver,
        error_flags: ErrorFlags,
        replays: bool,
    ) -> None:
        device, graph = region.device, region.graph
        place = place_of(device)
        inputs = {b: binder.tensor(f"x{at}", region.seen[b]) for at, b in enumerate(graph.inputs)}
        outputs = {b: binder.tensor(f"y{at}", region.seen[b]) for at, b in enumerate(graph.outputs)}
        self.plan, sources = plan_launches(inputs, outputs, uses, binder, graph.constants)
        self._updated = [at for at, buffer in enumerate(inputs) if buffer in graph.updated]
        self._inputs = [*inputs.values()]
        self._strides = [tensor.strides for tensor in self._inputs]
        self._masks = [tensor.alignment - 1 for tensor in self._inputs]
        self._readers = [*map(_reader, sources)]
        self._error_flags = error_flags
        is_steady = not any(map(callable, sources))  # random numbers differ at each call
        capture = TorchGraphCapture(device) if replays and is_steady and place != HOST else None
        hooks = replace(array_hooks(PYTORCH, place), adopt=None, capture=capture)
        self._run = bind_plan(self.plan, driver, hooks, error_flags)

    def __call__(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        if self._error_flags.pending:
            self._error_flags.check()
        arguments: list[Any] = [*map(_address, given)]
        is_aligned = not any(map(int.__and__, arguments, self._masks))
        if not is_aligned or [*map(_strides, given)] != self._strides:
            return self._run_on_copies(given)
        for read in self._readers:
            arguments.append(read(given))
        return self._run(*arguments)

    def _run_on_copies(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        copies = [*map(_conformed, given, self._inputs)]
        try:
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
