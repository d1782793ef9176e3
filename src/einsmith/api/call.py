"""Prepared calls: all that can be decided from types and layouts, decided once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import gcd
from operator import itemgetter
from typing import Any, TypeAlias

from einsmith.api.inspection import Inspection
from einsmith.api.library import Library, array_hooks
from einsmith.api.overlap import overlap_check
from einsmith.api.parameters import Parameters, Values
from einsmith.backends.driver import Driver
from einsmith.errors import ShapeError
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Param, Tensor
from einsmith.ir.walk import find, value_of
from einsmith.runtime.bind_plan import ArrayHooks, PlanFunction, PlanWriter, bind_plan
from einsmith.runtime.error_flags import ErrorFlags
from einsmith.runtime.launch_plan import LaunchPlan
from einsmith.runtime.layout import ALIGNMENT, Sizes

_MOST_WRITERS = 16

Run: TypeAlias = Callable[[Values, bool], Any]
"""`run(values, known)` gives the result. Unless the values are `known` to fit, it tests them
first, and gives None where they do not."""


@dataclass(frozen=True)
class CallBinding:
    """A launch plan at a call's sizes, and where each of its inputs is among the call's values."""

    parameters: Parameters
    inspection: Inspection
    plan: LaunchPlan
    driver: Driver
    sizes: Sizes
    error_flags: ErrorFlags
    writers: dict[object, PlanWriter]
    """A model's, by plan and array library. Its plans are long, and new sizes reuse their text."""

    def bind(self, hooks: ArrayHooks) -> PlanFunction:
        plan, driver, writers = self.plan, self.driver, self.writers
        if not self.parameters.is_model:
            return bind_plan(plan, driver, hooks, self.error_flags, self.sizes)
        if (key := (plan, id(driver), hooks.address)) not in writers:
            if len(writers) >= _MOST_WRITERS:
                del writers[next(iter(writers))]
            hooks = _replaying(hooks, plan, driver) if driver.device.target == "cuda" else hooks
            writers[key] = PlanWriter(plan, driver, hooks, self.error_flags, self.sizes)
        return writers[key].bind(self.sizes)

    @property
    def supplied(self) -> list[Tensor]:
        """The plan's inputs, as this call lays them out."""
        actual = {tensor.name: tensor for tensor in self.inspection.signature.tensors}
        return [actual[tensor.name] for tensor in self.plan.inputs]

    @property
    def written(self) -> list[str]:
        """The caller's arrays that the call changes."""
        names = self.parameters.updated.union(self.parameters.outputs)
        return [tensor.name for tensor in self.supplied if tensor.name in names]

    def overlap_check(self) -> Callable[[Sequence[int]], None]:
        supplied, written = self.supplied, self.written
        return overlap_check(supplied, [i for i, t in enumerate(supplied) if t.name in written])

    def params(self) -> list[tuple[int, Callable[[Any], Any]]]:
        """For each of the plan's parameters, its value's position and conversion."""
        positions = self.inspection.positions
        return [(positions[p.name], _conversion(p)) for p in self.plan.params]

    def limit_check(self) -> Callable[[Values], None] | None:
        """What refuses the scalar arguments that the program's types cannot hold, if any may be."""
        limits, sizes = self.plan.limits, self.sizes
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
        positions = {tensor.name: count + i for i, tensor in enumerate(self.plan.outputs)}
        positions.update(self.inspection.positions)
        chosen = [positions[name] for name in self.parameters.outputs]
        return picker(chosen) if self.parameters.gives_tuple else itemgetter(*chosen)


def _replaying(hooks: ArrayHooks, plan: LaunchPlan, driver: Any) -> ArrayHooks:
    """A vendor library's calls allocate through PyTorch, which the driver's capture would miss."""
    if driver.uses_host_memory or any(each.calls_vendor for each in plan.artifacts):
        return hooks
    capture = driver.graph_capture(hooks.stream)
    return replace(hooks, stream=capture.stream, capture=capture)


def direct_call(binding: CallBinding, library: Library, sample: Values) -> Run:
    """Runs on the arrays' own memory. This is the path whose every step a small kernel pays for."""
    positions, place, count = binding.inspection.positions, binding.inspection.place, len(sample)
    chosen = [positions[tensor.name] for tensor in binding.supplied]
    pick = None if chosen == list(range(count)) else picker(chosen)
    fits = library.guard([sample[position] for position in chosen])
    others = [(i, type(value)) for i, value in enumerate(sample) if i not in chosen]
    sizes = [(positions[name], sample[positions[name]]) for name in binding.parameters.sizes]
    written = [(name, positions[name]) for name in binding.written]
    check_overlap = binding.overlap_check()
    params, results, check_limits = binding.params(), binding.results(count), binding.limit_check()
    address, will_write = library.address, library.will_write
    launch = binding.bind(array_hooks(library, place))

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
        for position, convert in params:
            arguments.append(convert(values[position]))
        return results(values + launch(*arguments))

    return run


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
