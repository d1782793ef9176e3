"""A prepared call: all that follows from an operator's types and layouts, decided once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from einsmith.api.call import picker
from einsmith.api.library import Location, array_hooks
from einsmith.api.overlap import Overlap, overlap_check
from einsmith.api.pytorch import PYTORCH
from einsmith.ir.expr import Read, Tensor
from einsmith.ir.program import Program
from einsmith.ops.array import Declined
from einsmith.runtime.artifact import Artifact
from einsmith.runtime.bind_plan import bind_plan
from einsmith.runtime.launch_plan import BufferRef, LaunchPlan, LaunchPlanBuilder
from einsmith.runtime.layout import known, span
from einsmith.torch.eager_ops.generalize_shapes import Opened
from einsmith.torch.eager_ops.kernels import EagerProgram, counters

Run: TypeAlias = Callable[[list[torch.Tensor], list[Any]], Any]
"""Takes a call's tensors and symbolic numbers, adds to both lists, and gives the result."""

_ANYWHERE = 2**48
"""An address to measure gaps from."""


@dataclass(frozen=True)
class LoweredCall:
    """Places count the call's tensors, and then the fresh ones."""

    program: Program
    place: Location
    places: dict[str, int]
    fresh: Sequence[Tensor]
    params: dict[str, int]
    """Where each parameter is among the call's numbers, the constants and the suppliers' values."""
    constants: Sequence[Any]
    suppliers: Sequence[Callable[[list[torch.Tensor]], Any]]
    result: Callable[[list[torch.Tensor]], Any]


def prepare(call: LoweredCall, name: str) -> Run:
    """`name` is the operator's, which a tuning shows."""
    suppliers, result = call.suppliers, call.result
    if not call.program.outputs:
        allocators = [PYTORCH.allocator(tensor, call.place) for tensor in call.fresh]

        def idle(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
            numbers += [supply(tensors) for supply in suppliers]
            return result(tensors + [allocate() for allocate in allocators])

        return idle
    program = EagerProgram(call.program, call.place.kind, call.place.index)
    kernel, opened = program.kernel(), program.opened
    executable, error_flags = kernel.executable, kernel.error_flags
    plan, places = _launch_plan(call, executable.artifact, opened)
    hooks = replace(array_hooks(PYTORCH, call.place), adopt=None)
    launch = bind_plan(plan, executable.driver, hooks, error_flags)
    params = picker([call.params[opened.params[param.name]] for param in plan.params])
    arrays, hazards, constants = picker(places), _hazards(call), call.constants
    address, may_be_flagged = torch.Tensor.data_ptr, bool(error_flags.pending)

    def run(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
        for ours, theirs, low, high, is_harmful in hazards:
            gap = address(tensors[ours]) - address(tensors[theirs])
            if low < gap < high and is_harmful(gap):
                raise Declined("an output overlaps another argument")
        numbers += constants
        for supply in suppliers:
            numbers.append(supply(tensors))
        if may_be_flagged:
            error_flags.check()
        tensors += launch(*map(address, arrays(tensors)), *params(numbers))
        return result(tensors)

    tunables = [found for each in counters[:] if (found := each.kernel(program, name))]

    def counted(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
        for tunable in tunables:
            tunable.uses += 1
        return run(tensors, numbers)

    return counted if tunables else run


def _launch_plan(
    call: LoweredCall, artifact: Artifact, opened: Opened
) -> tuple[LaunchPlan, list[int]]:
    """The plan of one launch, and the place of each of its inputs among the call's tensors."""
    builder, program = LaunchPlanBuilder(), call.program
    numbers = {tensor.name: builder.output(tensor) for tensor in call.fresh}
    tensors = {tensor.name: tensor for tensor in (*program.inputs, *program.outputs)}
    views, places = [opened.views.get(tensor.name) for tensor in artifact.arguments], []
    for name, _ in filter(None, views):
        if name not in numbers:
            numbers[name] = builder.input(tensors[name])
            places.append(call.places[name])
    arguments = [BufferRef(numbers[view[0]], view[1]) if view else None for view in views]
    builder.launch(artifact, arguments, artifact.params, opened.sizes)
    return builder.finish(), places


def reads_in_step(program: Program, source: Tensor) -> bool:
    """Whether the program is one map that reads `source` only at the element that it writes."""
    if len(program.statements) != 1:
        return False
    (statement,) = program.statements
    target = statement.tensor
    if statement.combine or statement.is_scatter or source.dtype.itemsize != target.dtype.itemsize:
        return False

    def place(read: Read) -> object:
        pairs = zip(read.indices, read.tensor.shape, strict=True)
        return read.tensor.offset(tuple(0 if size == 1 else index for index, size in pairs))

    reads = (read for read in statement.reads if read.tensor == source)
    return all(place(read) == place(Read(target, statement.axes)) for read in reads)


def _hazards(call: LoweredCall) -> list[tuple[int, int, int, int, Callable[[int], bool]]]:
    """Pairs of the caller's tensors, and the gaps between their addresses at which they overlap."""
    program, places = call.program, call.places
    fresh = {tensor.name for tensor in call.fresh}
    written = [tensor for tensor in program.outputs if tensor.name not in fresh]
    read = {read.tensor for statement in program.statements for read in statement.reads}
    return [
        (
            places[ours.name],
            places[theirs.name],
            -span(ours)[1],
            span(theirs)[1],
            _harm(ours, theirs, theirs not in written and reads_in_step(program, theirs)),
        )
        for ours in written
        for theirs in dict.fromkeys((*program.inputs, *written))
        if places[ours.name] != places[theirs.name]
        and (theirs in read or theirs in written)
        and 0 not in known(theirs.shape)
    ]


def _harm(ours: Tensor, theirs: Tensor, may_coincide: bool) -> Callable[[int], bool]:
    """Views whose spans overlap may still interleave, as a matrix's columns do."""

    @lru_cache(maxsize=64)
    def is_harmful(gap: int) -> bool:
        if gap == 0:
            return not may_coincide
        try:
            overlap_check([ours, theirs], [0])([_ANYWHERE + gap, _ANYWHERE])
        except Overlap:
            return True
        return False

    return is_harmful
