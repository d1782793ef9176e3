"""A few operations with no trace of where they stand in a graph, so that equal layers are equal."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from einsmith.graph.graph import LoweringContext
from einsmith.graph.sizes import (
    Dim,
    Formula,
    Values,
    common_factor,
    is_symbolic,
    packed_strides,
    value_at,
)
from einsmith.graph.values import Buffer, Operation, View, mapped
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.dtypes import BOOL, FLOAT64, DType
from einsmith.ir.expr import Size, Sym, Tensor, as_expr, product
from einsmith.ir.program import Program
from einsmith.ir.walk import hint, substitute
from einsmith.lower.span import digits
from einsmith.ops.array import Array, Condition, Number, Scalar, axes_of, full, require
from einsmith.ops.builder import Builder
from einsmith.ops.operator import Operator
from einsmith.ops.types import number_type
from einsmith.runtime.codec import key_of
from einsmith.runtime.layout import symbols_of

Layouts = Mapping[Buffer, tuple[Dim, ...]]
"""The strides of the buffers that are not laid out as the front end has them."""

_SIZES = "sizes"
_WORDY = re.compile(r"native_|scaled_dot_product_|_legit.*|_for_cpu|_with_indices")
"""What a title leaves out of an operator's name."""


@dataclass(frozen=True)
class Loaded:
    """An input, broadcast to `shape`."""

    position: int
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Fused:
    """A view of an earlier step's result. `indices` are over the axes of `shape`."""

    step: int
    result: int
    shape: tuple[Size, ...]
    indices: tuple[Size, ...]


@dataclass(frozen=True)
class Passed:
    """A value that kernels take at run time: a formula's, or a CPU tensor's beside a GPU's."""

    position: int
    dtype: DType | None
    """None for a formula, which is a number and no tensor."""


@dataclass(frozen=True)
class Step:
    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: dict[int, tuple[DType, tuple[Size, ...]]]
    rounds: bool = field(repr=False)

    @property
    def name(self) -> str:
        return _WORDY.sub("", self.op.name).strip("_")


@dataclass(frozen=True)
class Lowered:
    program: Program
    sources: Mapping[str, int | Callable[[], Number]]
    """For each parameter, the position of a passed value, or what to ask at each call."""
    conditions: Sequence[tuple[int, Condition]]
    """What the lowerings require of the formulas at these positions."""
    owners: Mapping[str, tuple[int, int | None]]
    """For each tensor, the step that makes it, and which of its results it is, if any."""

    @property
    def is_random(self) -> bool:
        return any(map(callable, self.sources.values()))

    def require_of(self, passed: Sequence[View | Formula], values: Values) -> None:
        for position, (test, reason) in self.conditions:
            formula = passed[position]
            require(isinstance(formula, Formula) and test(formula.at(values)), reason)


@dataclass(frozen=True, eq=False)
class CanonicalSubgraph:
    context: LoweringContext
    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, int, Tensor], ...]
    """Each with the step and the result that it holds. An update's tensor is an input too."""
    symbols: tuple[Sym, ...]

    @cached_property
    def key(self) -> str:
        """With all else that decides its program, though not the schedules that suit it."""
        return key_of(repr(self), [step.rounds for step in self.steps])

    @property
    def outline(self) -> str:
        """What subgraphs share that differ only in the sizes that they were first seen at.

        It names stored tuning records, so the text that it hashes is a stored format.
        """
        parts = ("inputs", "steps", "outputs", "symbols")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in parts)
        text = f"Form(device={self.context.device!r}, {fields})".replace("Apply(", "Op(")
        return key_of(re.sub(r"hint=\d+", "", text))

    @property
    def title(self) -> str:
        """As `addmm, gelu -> bfloat16[64,3072]`, where a tilde marks a run-time size."""
        names = [step.name for step in self.steps]
        counted = [n if names.count(n) == 1 else f"{names.count(n)} {n}" for n in names]
        largest = max((t for *_, t in self.outputs), key=lambda t: hint(product(t.shape)))
        sizes = ",".join("~" * (not isinstance(n, int)) + str(hint(n)) for n in largest.shape)
        return f"{', '.join(dict.fromkeys(counted))} -> {largest.dtype}[{sizes}]"

    def lower(self, *, tf32: bool = False, deterministic: bool = False) -> Lowered:
        """Raises `Declined` where an operator does."""
        builder = Builder(self.context.device)
        builder.index = self.context.index
        inputs = [builder.input(tensor) for tensor in self.inputs]
        outputs = {
            (step, result): t if t in self.inputs else replace(t, name=builder.name(t.name))
            for step, result, t in self.outputs
        }
        owners: dict[str, tuple[int, int | None]] = {t.name: at for at, t in outputs.items()}
        results: dict[tuple[int, int], Array] = {}
        passed: dict[str, int] = {}
        scalars: dict[Scalar, int] = {}

        def array(operand: Any) -> Any:
            match operand:
                case Loaded(position, shape):
                    return inputs[position].expand(shape)
                case Fused(step, result, shape, indices):
                    return _indexed(results[step, result], shape, indices)
                case Passed(position, dtype):
                    # `passed` takes the place of this supplier, which is never asked.
                    number = builder.supplied(float, number_type(dtype or FLOAT64))
                    passed[[*builder.suppliers][-1]] = position
                    if dtype is not None:
                        return number.cast(dtype)
                    # Nor does the 1.0 count: a lowering that looks at it is declined below.
                    scalar = Scalar(number.at(()), 1.0)
                    scalars[scalar] = position
                    return scalar
            return operand

        for at, step in enumerate(self.steps):
            count = len(builder.statements)
            made = step.op.lower(builder, *mapped((step.args, step.kwargs), array))
            require(not builder.updates, "it changes an argument")
            require(not any(each.is_pinned for each in scalars), "a number follows from sizes")
            for result, (dtype, shape) in step.results.items():
                value = made[result] if isinstance(made, tuple | list) else made
                value = _fitted(value, dtype, shape)
                if outputs.get((at, result)) not in self.inputs:
                    value = builder.stored(value.rounded() if step.rounds else value, step.name)
                if value.tensor and value.tensor not in self.inputs:
                    owners.setdefault(value.tensor.name, (at, result))
                results[at, result] = value
            for statement in builder.statements[count:]:
                owners.setdefault(statement.tensor.name, (at, None))
        if loose := tuple(sym for sym in self.symbols if sym not in symbols_of(self.inputs)):
            # A program's symbols must be sizes of its arguments. Nothing reads this one.
            builder.input(Tensor(_SIZES, BOOL, loose, (0,) * len(loose)))
        extents = (
            axis.extent for each in builder.statements for axis in (*each.axes, *each.reduced)
        )
        for extent in dict.fromkeys(extents):
            if hint(extent):  # over an axis that might be empty, results cannot share a kernel
                builder.holds("lt", 0, extent)
        values = {tensor: results[place] for place, tensor in outputs.items()}
        program = builder.finish(values, tf32=tf32, deterministic=deterministic)
        conditions = [(at, each) for scalar, at in scalars.items() for each in scalar.conditions]
        return Lowered(program, {**builder.suppliers, **passed}, conditions, owners)


def _fitted(value: object, dtype: DType, shape: tuple[Size, ...]) -> Array:
    """A result in the graph's own type and spelling of its sizes. None stands for any values."""
    value = full(shape, 0, dtype) if value is None else value
    require(isinstance(value, Array), "the graph uses a result that only ATen gives")
    assert isinstance(value, Array)
    is_alike = [*map(hint, value.shape)] == [*map(hint, shape)]
    require(is_alike, "the graph uses a result that has another shape in ATen")
    return (value if value.shape == shape else value.view(shape, lambda *at: at)).cast(dtype)


def _indexed(x: Array, shape: tuple[Size, ...], indices: tuple[Size, ...]) -> Array:
    axes = axes_of(shape)
    if shape == x.shape and indices == tuple(0 if a.extent == 1 else a for a in axes):
        return x

    def source(*at: Size) -> list[Size]:
        return [substitute(as_expr(i), dict(zip(axes, at, strict=True))) for i in indices]

    return x.view(shape, source)


class Placed:
    """A subgraph, and what its inputs, outputs and symbols stand for at one place in a graph."""

    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Sequence[Buffer],
        layouts: Layouts,
        hints: Values,
        context: LoweringContext,
    ) -> None:
        self.outputs = tuple(outputs)
        self.inputs: dict[View, Tensor] = {}
        self.passed: list[View | Formula] = []
        self.symbols: dict[Dim, Sym] = {}
        self._layouts, self._hints = layouts, hints
        self._made: dict[Buffer, tuple[int, int]] = {}
        steps = tuple(self._step(at, operation) for at, operation in enumerate(operations))
        # Kernels are named after what they write, and a profile should tell them apart.
        name = "_".join(dict.fromkeys(step.name for step in (steps[0], steps[-1])))
        written = tuple((*self._made[each], self._written(name, each)) for each in outputs)
        inputs, symbols = tuple(self.inputs.values()), tuple(self.symbols.values())
        self.subgraph = CanonicalSubgraph(context, inputs, steps, written, symbols)

    def _written(self, name: str, buffer: Buffer) -> Tensor:
        target = buffer.producer.target if buffer.producer else None
        return self.inputs[_unbroadcast(target)] if target else self._tensor(name, buffer.whole)

    def _step(self, at: int, operation: Operation) -> Step:
        args, kwargs = mapped((operation.args, operation.kwargs), self._operand)
        results = {}
        for result, buffer in enumerate(operation.results):
            if buffer is not None:
                self._made[buffer] = at, result
                results[result] = buffer.dtype, self._sizes((operation.target or buffer).shape)
        is_narrow = any(dtype.is_narrow_float for dtype, _ in results.values())
        return Step(operation.op, args, kwargs, results, operation.rounds and is_narrow)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Formula):
            self.passed.append(value)
            return Passed(len(self.passed) - 1, None)
        if not isinstance(value, View):
            return self._size(value) if is_symbolic(value) else value
        shape = self._sizes(value.shape)
        if value.buffer in self._made and value.is_fusible:
            return Fused(*self._made[value.buffer], shape, _indices(value, shape))
        if value.buffer.is_passed:
            self.passed.append(value)
            return Passed(len(self.passed) - 1, value.buffer.dtype)
        view = _unbroadcast(value)
        if view not in self.inputs:
            self.inputs[view] = self._tensor(f"in{len(self.inputs)}", view)
        return Loaded([*self.inputs].index(view), shape)

    def _tensor(self, name: str, view: View) -> Tensor:
        dtype, strides = view.buffer.dtype, view.strides
        if chosen := self._layouts.get(view.buffer):
            strides = tuple(0 if dim is None else chosen[dim] for dim in view.dimensions or ())
        dense = Tensor.dense(name, dtype, self._sizes(view.shape))
        usual = packed_strides(view.shape, reversed(range(len(view.shape))))
        own = tuple(
            same if size == 1 or step == expected else self._size(step)
            for size, step, expected, same in zip(
                view.shape, strides, usual, dense.strides, strict=True
            )
        )
        alignment = math.gcd(common_factor(view.offset) * dtype.itemsize, view.buffer.alignment)
        tensor = replace(dense, strides=own, alignment=alignment)
        if view.buffer.constant is None or any(map(is_symbolic, view.sizes)):
            return tensor
        return (view.buffer.constant if view == view.buffer.whole else ConstantTensor).like(tensor)

    def _sizes(self, sizes: Sequence[Dim]) -> tuple[Size, ...]:
        return tuple(map(self._size, sizes))

    def _size(self, size: Dim) -> Size:
        """Sums and whole multiples stay so, for alignment. Any other term is a symbol."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Add and all(term.as_coeff_Mul()[0].is_Integer for term in size.args):
            return sum(self._sizes(size.as_ordered_terms()))
        if size.is_Mul and all(each.is_integer for each in size.args):
            return product(self._sizes(size.as_ordered_factors()))
        # A symbol is never negative, so it stands for the magnitude of an integer that is.
        seen = value_at(size, self._hints)
        magnitude = size if seen >= 0 else -size
        if magnitude not in self.symbols:
            symbol = Sym(f"n{len(self.symbols)}", abs(seen))
            require(symbol.hint <= symbol.limit, "an integer is too large to be a size")
            self.symbols[magnitude] = symbol
        return self.symbols[magnitude] if seen >= 0 else -self.symbols[magnitude]


def _unbroadcast(view: View) -> View:
    """One spelling of the elements that a view reads."""
    shape = tuple(
        1 if s == 0 and n != 0 else n for n, s in zip(view.shape, view.strides, strict=True)
    )
    strides = tuple(0 if n == 1 else s for n, s in zip(shape, view.strides, strict=True))
    return replace(view, shape=shape, strides=strides)


def _indices(view: View, shape: tuple[Size, ...]) -> tuple[Size, ...]:
    axes, buffer = axes_of(shape), view.buffer
    if (dims := view.dimensions) is not None:
        return tuple(axes[dims.index(d)] if d in dims else 0 for d in range(len(buffer.shape)))
    if runs := view.runs:
        found: list[Size] = [0] * len(buffer.shape)
        for run in runs:
            place = run.start + sum(axes[dim] * step for dim, step in run.steps.items())
            sizes = [buffer.shape[dim] for dim in reversed(run.dims)]
            for dim, digit in zip(reversed(run.dims), digits(place, sizes), strict=True):
                found[dim] = digit
        return tuple(found)
    terms = zip(axes, view.strides, strict=True)
    offset = view.offset + sum(axis * step for axis, step in terms if axis.extent != 1)
    return tuple(
        0 if size == 1 else offset // step % size
        for size, step in zip(buffer.shape, buffer.strides, strict=True)
    )
