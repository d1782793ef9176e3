"""A prepared call: all that follows from an operator's types and layouts, decided once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import add
from typing import Any, TypeAlias

import torch

from einsmith.api.call import picker
from einsmith.api.library import Place
from einsmith.api.overlap import Overlap, overlap_check
from einsmith.api.pytorch import PYTORCH
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Read, Tensor
from einsmith.ir.program import Program
from einsmith.ops.array import Declined
from einsmith.runtime.executable import Bound
from einsmith.runtime.faults import is_bad_index
from einsmith.runtime.layout import known, span
from einsmith.torch.eager_ops.kernels import Kernel, kernel_for

Run: TypeAlias = Callable[[list[torch.Tensor], list[Any]], Any]
"""Takes a call's tensors and symbolic numbers, adds to both lists, and gives the result."""

_ANYWHERE = 2**48
"""An address to measure gaps from."""


@dataclass(frozen=True)
class Recipe:
    """A lowered call. Places count the call's tensors, and then the fresh ones."""

    program: Program
    place: Place
    places: dict[str, int]
    fresh: Sequence[Tensor]
    params: dict[str, int]
    """Where each parameter is among the call's numbers, the constants and the suppliers' values."""
    constants: Sequence[Any]
    suppliers: Sequence[Callable[[list[torch.Tensor]], Any]]
    result: Callable[[list[torch.Tensor]], Any]


def prepare(recipe: Recipe) -> Run:
    allocators = [PYTORCH.allocator(tensor, recipe.place) for tensor in recipe.fresh]
    suppliers, result = recipe.suppliers, recipe.result
    if not recipe.program.outputs:

        def idle(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
            numbers += [supply(tensors) for supply in suppliers]
            return result(tensors + [allocate() for allocate in allocators])

        return idle
    kernel, opened = kernel_for(recipe.program, recipe.place.kind, recipe.place.index)
    artifact, bound = kernel.executable.artifact, kernel.executable.bind(opened.sizes)
    views = [opened.views[tensor.name] for tensor in artifact.arguments]
    places, shifts = [recipe.places[name] for name, _ in views], [shift for _, shift in views]
    if bound.offsets:
        scratch = Tensor.dense("", DType.UINT8, (bound.scratch_bytes,))
        allocators.append(PYTORCH.allocator(scratch, recipe.place))
        places += [-1] * len(bound.offsets)  # the scratch is the last tensor to be allocated
        shifts += bound.offsets.values()
    arrays, is_shifted = picker(places), any(shifts)
    params = picker([recipe.params[opened.params[param.name]] for param in artifact.params])
    hazards, constants = _hazards(recipe), recipe.constants
    launch, stream = _checked(kernel, bound), PYTORCH.stream(recipe.place)
    address = torch.Tensor.data_ptr

    def run(tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
        for ours, theirs, low, high, is_harmful in hazards:
            gap = address(tensors[ours]) - address(tensors[theirs])
            if low < gap < high and is_harmful(gap):
                raise Declined("an output overlaps another argument")
        numbers += constants
        for supply in suppliers:
            numbers.append(supply(tensors))
        for allocate in allocators:
            tensors.append(allocate())
        addresses = map(address, arrays(tensors))
        launch(
            stream(),
            0,  # the address of the fault words, which `_checked` fills in
            *(map(add, addresses, shifts) if is_shifted else addresses),
            *params(numbers),
        )
        return result(tensors)

    return run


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


def _hazards(recipe: Recipe) -> list[tuple[int, int, int, int, Callable[[int], bool]]]:
    """Pairs of the caller's tensors, and the gaps between their addresses at which they overlap."""
    program, places = recipe.program, recipe.places
    fresh = {tensor.name for tensor in recipe.fresh}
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


def _checked(kernel: Kernel, bound: Bound) -> Callable[..., Any]:
    """The launch, raising for a bad index or value: on a GPU, at the kernel's next call."""
    executable, launch, watch = kernel.executable, bound.launch, kernel.watch
    if not executable.can_fault:
        return launch
    blank = ctypes.c_int32 * len(executable.messages)

    def on_host(stream: int, _: int, *arguments: Any) -> None:
        words = blank()
        launch(stream, ctypes.addressof(words), *arguments)
        if any(words):
            raise _fault(executable.fault(words) or "", is_late=False)

    def on_device(stream: int, _: int, *arguments: Any) -> None:
        assert watch is not None
        if not watch.is_clear() and (message := watch.take()):
            raise _fault(f"{message} (in an earlier call of this operator)", is_late=True)
        launch(stream, watch.address, *arguments)

    return on_device if watch else on_host


class Fault(Exception):
    """A kernel has met bad data. It has run, so what it writes in place has changed."""

    is_late = False
    """Whether that was in an earlier call."""


class BadIndex(Fault, IndexError):
    pass


class BadValue(Fault, RuntimeError):
    pass


def _fault(message: str, is_late: bool) -> Fault:
    fault = (BadIndex if is_bad_index(message) else BadValue)(message)
    fault.is_late = is_late
    return fault
