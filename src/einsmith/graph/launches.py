"""A graph's kernels as a launch plan, at fixed sizes or with symbols of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from einsmith.graph.kernels import GraphKernel
from einsmith.graph.sizes import Dim, Formula, Values, symbols_in, value_at
from einsmith.graph.subgraphs import Placed
from einsmith.graph.values import Buffer, View
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Size, Sym, Tensor
from einsmith.runtime.launch_plan import BufferRef, LaunchPlan, LaunchPlanBuilder, ParamValue
from einsmith.runtime.layout import Sizes, substituted


@dataclass(frozen=True)
class Use:
    """A kernel at one place in a graph."""

    placed: Placed
    kernel: GraphKernel
    others: tuple[Placed, ...] = ()
    """The further members of a batch, which have the same sizes and parameters."""

    @property
    def members(self) -> tuple[Placed, ...]:
        return (self.placed, *self.others)


class Binder:
    """One set of sizes."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.size: Callable[[Dim], int] = cache(partial(value_at, values=values))
        self._symbols: dict[tuple[object, ...], dict[str, int]] = {}

    def symbols(self, placed: Placed) -> dict[str, int]:
        """Symbols are named by their order, so equal layers share one answer."""
        key = tuple(placed.symbols)
        if key not in self._symbols:
            self._symbols[key] = {s.name: self.size(size) for size, s in placed.symbols.items()}
        return self._symbols[key]


class PlanSymbols:
    """Gives each size that varies a symbol, so that one plan serves all of their values."""

    def __init__(self, hints: Binder) -> None:
        self._hints = hints
        self._symbols: dict[Dim, Sym] = {}

    def size(self, dim: Dim) -> Size:
        if not symbols_in([dim]):
            return int(dim)
        if dim not in self._symbols:
            self._symbols[dim] = Sym(f"size{len(self._symbols)}", self._hints.size(dim))
        return self._symbols[dim]

    def at(self, binder: Binder) -> Sizes:
        return {symbol.name: binder.size(dim) for dim, symbol in self._symbols.items()}


def tensor_of(name: str, buffer: Buffer, size: Callable[[Dim], Size]) -> Tensor:
    shape, strides = tuple(map(size, buffer.shape)), tuple(map(size, buffer.strides))
    return Tensor(name, buffer.dtype, shape, strides, buffer.alignment)


class InputElement(NamedTuple):
    """A scalar that is read from an input on the host, beside a GPU."""

    input: int
    offset: Dim
    """In elements."""


ParamSource: TypeAlias = InputElement | Formula | Callable[[], bool | int | float]


def plan_launches(
    inputs: Mapping[Buffer, Tensor],
    outputs: Mapping[Buffer, Tensor],
    uses: Sequence[Use],
    size: Callable[[Dim], Size],
    constants: Mapping[Buffer, np.ndarray[Any, Any]],
) -> tuple[LaunchPlan, list[ParamSource]]:
    """The plan, and where each call finds the values of its parameters."""
    builder = LaunchPlanBuilder()
    numbers = {buffer: builder.input(tensor) for buffer, tensor in inputs.items()}
    numbers |= {buffer: builder.output(tensor) for buffer, tensor in outputs.items()}
    loaded = (view for use in uses for placed in use.members for view in placed.inputs)
    for buffer in dict.fromkeys(view.buffer for view in loaded):
        if buffer in constants:
            tensor = tensor_of(f"constant{len(numbers)}", buffer, size)
            numbers[buffer] = builder.constant(tensor, constants[buffer])
    sources: list[ParamSource] = []

    def param(ours: Param, source: View | ParamSource) -> ParamValue:
        if isinstance(source, View):
            source = InputElement(numbers[source.buffer], source.offset)
        sources.append(source)
        return builder.param(Param(f"{ours.name}_{len(sources)}", ours.dtype))

    for use in uses:
        placed, artifact = use.placed, use.kernel.artifact
        sizes = {symbol.name: size(dim) for dim, symbol in placed.symbols.items()}
        refs: dict[str, BufferRef] = {}
        for copy, member in enumerate(use.members):
            read, written = (
                tensors[copy * len(tensors) // len(use.members) :]
                for tensors in (artifact.inputs, artifact.outputs)
            )
            # An input that only carries a subgraph's loose symbols has no view, and is never read.
            for tensor, view in zip(read, member.inputs, strict=False):
                offset = size(view.offset * tensor.dtype.itemsize)
                refs[tensor.name] = BufferRef(numbers[view.buffer], offset)
            for tensor, buffer in zip(written, member.outputs, strict=False):
                if buffer.overwrites:
                    numbers[buffer] = numbers[buffer.memory]
                elif buffer not in numbers:
                    named = replace(tensor, name=f"{tensor.name}_{len(numbers)}")
                    numbers[buffer] = builder.temporary(substituted(named, sizes))
                refs.setdefault(tensor.name, BufferRef(numbers[buffer]))
        # Each source is asked once, though a kernel may take its value in several types or none.
        taken = {each.name: each for each in artifact.params}
        values = {
            name: param(
                taken.get(name, Param(name, DType.INT64)),
                source if callable(source) else placed.passed[source],
            )
            for name, source in use.kernel.lowered.sources.items()
        }
        arguments = [refs.get(tensor.name) for tensor in artifact.arguments]
        builder.launch(artifact, arguments, [values[p.name] for p in artifact.params], sizes)
    return builder.finish(), sources
