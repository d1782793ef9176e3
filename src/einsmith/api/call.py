"""Prepared calls: all that can be decided from types and layouts, decided once."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from operator import itemgetter
from typing import Any, TypeAlias

from einsmith.api.inspection import Inspection
from einsmith.api.library import Library
from einsmith.api.overlap import overlap_check
from einsmith.api.parameters import Parameters, Values
from einsmith.errors import ShapeError
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Tensor
from einsmith.ir.walk import find
from einsmith.runtime import arenas
from einsmith.runtime.executable import Bound, Executable
from einsmith.runtime.faults import Watch
from einsmith.runtime.layout import ALIGNMENT, value_of

Run: TypeAlias = Callable[[Values, bool], Any]
"""`run(values, known)` gives the result. Unless the values are `known` to fit, it tests them
first, and gives None where they do not."""


@dataclass(frozen=True)
class Binding:
    """A loaded artifact, and where each of its arguments is among a call's values."""

    parameters: Parameters
    inspection: Inspection
    executable: Executable
    bound: Bound
    watch: Watch | None

    @property
    def supplied(self) -> list[Tensor]:
        """The artifact's arguments that the caller passes, as this call lays them out."""
        actual = {tensor.name: tensor for tensor in self.inspection.signature.tensors}
        return [actual[t.name] for t in self.executable.artifact.arguments if t.name in actual]

    @property
    def fresh(self) -> list[tuple[int, Tensor]]:
        """The outputs to allocate, each with its place among the artifact's arguments."""
        return [
            (position, self.bound.tensors[tensor.name])
            for position, tensor in enumerate(self.executable.artifact.arguments)
            if tensor.name not in self.inspection.positions
        ]

    @property
    def written(self) -> list[str]:
        """The caller's arrays that the call changes."""
        names = self.parameters.updated.union(self.parameters.outputs)
        return [tensor.name for tensor in self.supplied if tensor.name in names]

    def overlap_check(self) -> Callable[[Sequence[int]], None]:
        supplied, written = self.supplied, self.written
        return overlap_check(supplied, [i for i, t in enumerate(supplied) if t.name in written])

    def params(self) -> list[tuple[int, Callable[[Any], Any]]]:
        """For each of the artifact's parameters, its value's position and conversion."""
        positions = self.inspection.positions
        return [(positions[p.name], _conversion(p)) for p in self.executable.artifact.params]

    def limit_check(self) -> Callable[[Values], None] | None:
        """What refuses the scalar arguments that the program's types cannot hold, if any may be."""
        limits, sizes = self.executable.artifact.limits, self.bound.sizes
        params = find(Param, *(limit.condition for limit in limits))
        sources = [(p.name, self.inspection.positions[p.name], _conversion(p)) for p in params]

        def check(values: Values) -> None:
            given = {name: convert(values[position]) for name, position, convert in sources}
            for limit in limits:
                if not value_of(limit.condition, {**sizes, **given}):
                    shown = ", ".join(f"{name} = {value}" for name, value in given.items())
                    raise ShapeError(
                        f"with {shown}, {limit.message}. Widen the other operand with `.cast`."
                    )

        return check if limits else None

    def results(self, count: int) -> Callable[[Values], Any]:
        """Picks the result from a call's `count` values, followed by its fresh outputs."""
        positions = {tensor.name: count + i for i, (_, tensor) in enumerate(self.fresh)}
        positions.update(self.inspection.positions)
        chosen = [positions[name] for name in self.parameters.outputs]
        return picker(chosen) if self.parameters.gives_tuple else itemgetter(*chosen)


def direct_call(binding: Binding, library: Library, sample: Values) -> Run:
    """Runs on the arrays' own memory. This is the path whose every step a small kernel pays for."""
    positions, place, count = binding.inspection.positions, binding.inspection.place, len(sample)
    chosen = [positions[tensor.name] for tensor in binding.supplied]
    pick = None if chosen == list(range(count)) else picker(chosen)
    fits = library.guard([sample[position] for position in chosen])
    others = [(i, type(value)) for i, value in enumerate(sample) if i not in chosen]
    sizes = [(positions[name], sample[positions[name]]) for name in binding.parameters.sizes]
    written = [(name, positions[name]) for name in binding.written]
    check_overlap = binding.overlap_check()
    fresh = [(slot, library.allocator(tensor, place)) for slot, tensor in binding.fresh]
    params, results, check_limits = binding.params(), binding.results(count), binding.limit_check()
    address, stream, will_write = library.address, library.stream(place), library.will_write
    made = [tensor.name for _, tensor in binding.fresh]
    if binding.executable.artifact.calls_vendor:
        binding = replace(binding, bound=binding.executable.bind(binding.bound.sizes, movable=made))
    launch = _with_faults(binding, _with_scratch(binding, library))
    faults = binding.watch.address if binding.watch else 0

    def run(values: Values, known: bool) -> Any:
        nonlocal fits
        if len(values) != count:
            return None
        arrays = values if pick is None else pick(values)
        if not fits(*arrays):
            if not known:
                return None
            fits = library.guard(arrays)  # it heeds PyTorch's modes too, and one has changed
        if others and not known:
            for position, kind in others:
                if type(values[position]) is not kind:
                    return None
            for position, size in sizes:
                if values[position] != size:
                    return None
        arguments = [*map(address, arrays)]
        if gcd(*arguments) % ALIGNMENT and not known:  # one test for every address
            return None
        if check_limits:
            check_limits(values)
        if written:
            check_overlap(arguments)
            for name, position in written:
                will_write(name, values[position])
        for slot, allocate in fresh:
            output = allocate()
            values += (output,)
            arguments.insert(slot, address(output))
        for position, convert in params:
            arguments.append(convert(values[position]))
        if moved := launch(stream(), faults, *arguments):
            values = values[:count] + _adopted(made, values[count:], moved)
        return results(values)

    return run


def _adopted(names: Sequence[str], fresh: Values, moved: Mapping[str, Any]) -> Values:
    """The fresh outputs, but for those that the vendor library made itself."""
    from einsmith.api.pytorch import PYTORCH

    def like(ours: Any, theirs: Any) -> Any:
        return theirs if type(theirs) is type(ours) else PYTORCH.to_numpy(theirs)

    pairs = zip(names, fresh, strict=True)
    return tuple(like(ours, moved[name]) if name in moved else ours for name, ours in pairs)


def _with_scratch(binding: Binding, library: Library) -> Callable[..., Any]:
    bound, split = binding.bound, len(binding.executable.artifact.arguments)
    size = bound.scratch_bytes
    if not bound.offsets:
        return bound.launch

    def on_host(stream: int, faults: int, *arguments: Any) -> Any:
        arena = arenas.borrow(size)
        moved = bound.run(stream, faults, arguments[:split], arena.address, arguments[split:])
        arenas.give_back(arena)
        return moved

    if binding.executable.driver.uses_host_memory:
        return on_host
    allocate = library.allocator(Tensor.dense("", DType.UINT8, (size,)), binding.inspection.place)
    address = library.address

    def on_device(stream: int, faults: int, *arguments: Any) -> Any:
        arena = allocate()  # the allocator hands it out again only in this stream's order
        return bound.run(stream, faults, arguments[:split], address(arena), arguments[split:])

    return on_device


def _with_faults(binding: Binding, launch: Callable[..., Any]) -> Callable[..., Any]:
    executable = binding.executable
    if binding.watch or not executable.can_fault:
        return launch
    blank = ctypes.c_int32 * len(executable.messages)
    clear = bytes(blank())

    def checked(stream: int, _: int, *arguments: Any) -> Any:
        words = blank()
        moved = launch(stream, ctypes.addressof(words), *arguments)
        if bytes(words) != clear:
            raise IndexError(executable.fault(words))
        return moved

    return checked


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _conversion(param: Param) -> Callable[[Any], Any]:
    def to_integer(value: Any) -> int:
        if not -(2**63) <= (number := int(value)) < 2**63:
            raise ShapeError(f"the scalar {param.name} does not fit in int64")
        return number

    def to_float(value: Any) -> float:
        return float(to_integer(value) if isinstance(value, int) else value)

    return bool if param.dtype is DType.BOOL else to_float if param.dtype.is_float else to_integer
