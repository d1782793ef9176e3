"""Builds a graph from calls of the operator library, at fixed sizes or at run-time ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from einsmith.errors import ProgramError, ShapeError
from einsmith.graph.folding import Elements, evaluate, leaves_of
from einsmith.graph.graph import Graph, LoweringContext
from einsmith.graph.reframe import reframe, reframe_fold
from einsmith.graph.sizes import (
    Dim,
    Formula,
    Values,
    expanded,
    is_symbolic,
    packed_strides,
    symbols_in,
    value_at,
    volume,
)
from einsmith.graph.symbols import SizeTable
from einsmith.graph.traits import Examiner
from einsmith.graph.values import Buffer, Operation, View, leaves, mapped
from einsmith.ir.build import apply
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ir.expr import Tensor
from einsmith.ops.array import Array, Declined, Scalar, as_array, noting_equal_sizes
from einsmith.ops.builder import Builder
from einsmith.ops.operator import Operator
from einsmith.ops.registry import lookup

MOST_ELEMENTS = 2**40
"""In any one tensor."""
MOST_PINNED = 4096
"""The elements of an input whose values a graph may be built for."""

_Results = tuple[bool, list[tuple[DType, tuple[Dim, ...]] | None]]
"""Whether an operator gives one array, and the type and shape of each of its results."""


class GraphBuilder:
    """Values are views, whose `permuted`, `reshaped` and `broadcast` cost nothing.

    As with arrays, a view of an input shows the updates that were made before it is read. `hints`
    has the value of each run-time size in the call that the graph is built for.
    """

    def __init__(self, hints: Values | None = None, context: LoweringContext | None = None) -> None:
        self.sizes = SizeTable(hints or {})
        self.context = context or LoweringContext()
        self.matrix_types: set[DType] = set()
        """The operands that the device's matrix instructions take, where the device is known."""
        self.pinned: set[Buffer] = set()
        """The inputs whose values the graph holds for."""
        self.states: dict[Buffer, tuple[str, Elements]] = {}
        """The inputs that a model keeps between calls, with their names and first values."""
        self._graph = Graph(self.context)
        self._examiner = Examiner(self.sizes.hints, self.context)
        self._readers: dict[Buffer, Callable[[], Elements]] = {}
        self._results: dict[str, _Results] = {}
        self._ages: dict[Buffer, int] = {}
        self._varying: set[Buffer] = set()

    def input(
        self, dtype: DType, shape: Sequence[Dim], values: Callable[[], Elements] | None = None
    ) -> View:
        """`values` reads the call's argument, should the graph depend on it."""
        buffer = _dense(dtype, shape)
        self._graph.inputs.append(buffer)
        self._varying.add(buffer)
        if values:
            self._readers[buffer] = values
        return buffer.whole

    def constant(self, values: Elements) -> View:
        """It makes no copy, so the array must not change."""
        buffer = _dense(_type_of(values), values.shape)
        self._graph.constants[buffer] = values
        return buffer.whole

    def state(self, name: str, values: Elements) -> View:
        """An input that the model supplies itself, and whose updates last into the next call."""
        view = self.input(_type_of(values), values.shape)
        self.states[view.buffer] = name, values
        return view

    def call(self, op: str | Operator, *args: Any, **kwargs: Any) -> Any:
        """A view, or a tuple of them for an operator of several results."""
        operation, is_single = self._operation(op, args, kwargs)
        made = [buffer.whole if buffer else None for buffer in operation.results]
        if operation.op.is_elementwise:  # a buffer may get another shape, and its view keeps this
            reframe(operation, self._ages)
        else:
            reframe_fold(operation)
        self.append(operation)
        return made[0] if is_single else tuple(made)

    def update(self, op: str | Operator, target: View, *args: Any, **kwargs: Any) -> None:
        """Writes `op(target, ...)` over `target`, which is a view of an input."""
        memory = target.buffer.memory
        if memory not in self._graph.inputs or target.may_overlap(self.sizes.hints):
            raise ProgramError(f"{op} can update only distinct elements of an input")

        def apart(leaf: Any) -> Any:
            is_alias = isinstance(leaf, View) and leaf.buffer.memory is memory
            return self.call("clone", leaf) if is_alias else leaf

        args, kwargs = mapped((args, kwargs), apart)
        operation, _ = self._operation(op, (target, *args), kwargs)
        if [(b.dtype, b.shape) for b in operation.buffers] != [(memory.dtype, target.shape)]:
            raise ShapeError(f"the result of {op} does not fit the view that it updates")
        operation.update_in_place()
        self.append(operation)

    def append(self, operation: Operation) -> None:
        """For a front end that knows an operation's results itself."""
        for buffer in operation.buffers:
            if self.hint(volume(buffer.shape)) > MOST_ELEMENTS:
                shape = [*map(self.hint, buffer.shape)]
                raise ShapeError(
                    f"{operation.op.name} would make a tensor of shape {shape},"
                    " and the limit is 2**40 elements"
                )
        try:
            operation.traits = self._examiner.traits(operation)
        except Declined as declined:
            raise ProgramError(f"{operation.op.name} cannot be compiled: {declined}") from None
        self._graph.append(operation)
        read = [view.buffer for view in operation.operands]
        is_free = operation.op.is_elementwise and all(self._ages.get(b, -1) < 0 for b in read)
        for buffer in operation.buffers:  # what is made of inputs alone suits any shape
            self._ages[buffer] = -1 if is_free else len(self._ages)
        is_sized = bool(self.sizes.hints and operation.symbols)
        if is_sized or operation.traits.is_random or not self._varying.isdisjoint(read):
            self._varying.update(operation.buffers)

    def reshape(self, view: View, shape: Sequence[Dim]) -> View:
        """A view where there is one, and else a copy."""
        shape = tuple(map(expanded, shape))
        if not self.holds("eq", volume(view.shape), volume(shape)):
            sizes = ([*map(self.hint, each)] for each in (view.shape, shape))
            raise ShapeError("a tensor of shape {} cannot take the shape {}".format(*sizes))
        if found := view.reshaped(shape):
            return found
        if not _is_row_major(view):
            view = self.call("clone", view)
        return replace(view, shape=shape, strides=_row_major(shape))

    def hint(self, dim: Dim) -> int:
        return value_at(dim, self.sizes.hints)

    def holds(self, relation: str, left: Dim, right: Dim) -> bool:
        """Compares sizes by lt, le, eq or ne. The graph then holds only for that answer."""
        return self.sizes.holds(apply(relation, self.sizes.size(left), self.sizes.size(right)))

    def fixed(self, dim: Dim) -> int:
        """The graph then holds only for this value."""
        return int(self.sizes.fixed(dim))

    def is_constant(self, view: View) -> bool:
        """Whether it depends on no input and no run-time size."""
        return view.buffer not in self._varying and not symbols_in(view.sizes)

    def values(self, view: View) -> Elements:
        """Works it out now. The graph then holds only for the inputs and sizes that this takes."""
        known = self._graph.constants
        operations, roots = leaves_of([view], known)
        if any(each.target or each.traits.is_random for each in operations):
            raise ProgramError("a shape depends on random numbers, or on the model's state")
        given = {}
        for buffer in (each for each in roots if each not in known):
            if buffer not in self._readers or self.hint(volume(buffer.shape)) > MOST_PINNED:
                raise ProgramError(
                    f"a shape depends on the values of an input with over {MOST_PINNED} elements"
                )
            self.pinned.add(buffer)
            for size in buffer.shape:
                self.fixed(size)
            given[buffer] = self._readers[buffer]()
        for symbol in symbols_in(view.sizes).union(*(each.symbols for each in operations)):
            self.fixed(symbol)
        given |= {buffer: known[buffer] for buffer in roots if buffer in known}
        return evaluate([view], given, self.sizes.hints, self.context)[0]

    def finish(self, *outputs: View) -> Graph:
        """Each output gets row-major memory of its own."""
        graph, taken = self._graph, set()
        for view in self._graph.latest(outputs):
            buffer = view.buffer
            is_new = buffer.producer and not buffer.overwrites and buffer not in taken
            is_whole = volume(view.shape) == volume(buffer.shape) and view.offset == 0
            if not (is_new and is_whole and _is_row_major(view)):
                operation, _ = self._operation("clone", (view,), {})
                self.append(operation)
                buffer = operation.buffers[0]
            graph.returned[buffer] = _dense(buffer.dtype, view.shape)
            taken.add(buffer)
            graph.outputs.append(buffer)
        return graph

    def _operation(self, op: str | Operator, args: Any, kwargs: Any) -> tuple[Operation, bool]:
        """The types and shapes of its results come from lowering it once."""
        given = mapped((args, kwargs), lambda leaf: expanded(leaf) if is_symbolic(leaf) else leaf)
        operation = Operation(lookup(op) if isinstance(op, str) else op, *self._graph.latest(given))
        outline = mapped(given, lambda x: (x.buffer.dtype, x.shape) if isinstance(x, View) else x)
        if (key := repr((operation.op, outline))) not in self._results:
            self._results[key] = self._lower(operation.op, given)
        is_single, results = self._results[key]
        operation.results = [each and _dense(*each, operation) for each in results]
        return operation, is_single

    def _lower(self, op: Operator, arguments: Any) -> _Results:
        builder, sizes = Builder(self.context.device), self.sizes

        def array(leaf: Any) -> Any:
            if isinstance(leaf, View):
                shape = tuple(map(sizes.size, leaf.shape))
                return builder.input(Tensor.dense("x", leaf.buffer.dtype, shape))
            if isinstance(leaf, Formula):
                number = leaf.at(sizes.hints)
                return Scalar(as_array(number).at(()), number)
            return sizes.size(leaf) if is_symbolic(leaf) else leaf

        try:
            with noting_equal_sizes() as pairs:
                made = op.lower(builder, *mapped(arguments, array))
                results = [
                    (x.dtype, x.shape) if isinstance(x, Array) else None for x in leaves(made)
                ]
        except (Declined, TypeError) as error:
            raise ProgramError(f"{op!r} does not take these arguments: {error}") from None
        for condition in (*builder.assumptions, *(apply("eq", *pair) for pair in pairs)):
            sizes.holds(condition)
        dims = [each and (each[0], tuple(map(sizes.dim, each[1]))) for each in results]
        return isinstance(made, Array), dims


def _type_of(values: Elements) -> DType:
    if values.dtype.name not in DTYPES:
        raise ProgramError(f"a constant has the type {values.dtype}, which is not supported")
    return DTYPES[values.dtype.name]


def _row_major(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return packed_strides(tuple(shape), reversed(range(len(shape))))


def _is_row_major(view: View) -> bool:
    steps = zip(view.shape, view.strides, _row_major(view.shape), strict=True)
    return 0 in view.shape or all(size == 1 or ours == usual for size, ours, usual in steps)


def _dense(dtype: DType, shape: Sequence[Dim], producer: Operation | None = None) -> Buffer:
    return Buffer(dtype, tuple(shape), _row_major(shape), producer)
