"""Builds a graph of fixed sizes from calls of the operator library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einsmith.errors import ProgramError, ShapeError
from einsmith.graph.graph import Graph, LoweringContext
from einsmith.graph.sizes import packed_strides
from einsmith.graph.traits import Examiner
from einsmith.graph.values import Buffer, Operation, View, leaves, mapped
from einsmith.ir.dtypes import DTYPES, DType
from einsmith.ir.expr import Tensor
from einsmith.ops.array import Array, Declined
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lookup
from einsmith.runtime.layout import known


class GraphBuilder:
    """Values are views, whose `permuted`, `reshaped` and `broadcast` cost nothing.

    As with arrays, a view of an input shows the updates that were made before it is read.
    """

    def __init__(self) -> None:
        self._graph = Graph(LoweringContext())
        self._examiner = Examiner({}, self._graph.context)

    def input(self, dtype: DType, shape: Sequence[int]) -> View:
        self._graph.inputs.append(_dense(dtype, shape))
        return self._graph.inputs[-1].whole

    def constant(self, values: np.ndarray[Any, Any]) -> View:
        if values.dtype.name not in DTYPES:
            raise ProgramError(f"a constant has the type {values.dtype}, which is not supported")
        buffer = _dense(DTYPES[values.dtype.name], values.shape)
        self._graph.constants[buffer] = values.copy()
        return buffer.whole

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A view, or a tuple of them for an operator of several results."""
        operation, results = self._operation(name, args, kwargs)
        self._append(operation)
        views = tuple(buffer and buffer.whole for buffer in operation.results)
        return views[0] if isinstance(results, Array) else views

    def update(self, name: str, target: View, *args: Any, **kwargs: Any) -> None:
        """Writes `name(target, ...)` over `target`, which is a view of an input."""
        memory = target.buffer.memory
        if memory not in self._graph.inputs or target.may_overlap({}):
            raise ProgramError(f"{name} can update only distinct elements of an input")

        def apart(leaf: Any) -> Any:
            is_alias = isinstance(leaf, View) and leaf.buffer.memory is memory
            return self.call("clone", leaf) if is_alias else leaf

        args, kwargs = mapped((args, kwargs), apart)
        operation, _ = self._operation(name, (target, *args), kwargs)
        if [(b.dtype, b.shape) for b in operation.buffers] != [(memory.dtype, target.shape)]:
            raise ShapeError(f"the result of {name} does not fit the view that it updates")
        operation.update_in_place()
        self._append(operation)

    def finish(self, *outputs: View) -> Graph:
        """Each output gets memory of its own."""
        graph = self._graph
        for view in outputs:
            buffer = view.buffer
            is_new = buffer.producer and not buffer.overwrites and buffer not in graph.outputs
            own = view if is_new and view == buffer.whole else self.call("clone", view)
            graph.outputs.append(own.buffer)
        return graph

    def _operation(self, name: str, args: Any, kwargs: Any) -> tuple[Operation, Any]:
        """The types and shapes of its results come from lowering it once."""
        operation = Operation(lookup(name), *self._graph.latest((args, kwargs)))
        builder = Builder(self._graph.context.device)

        def array(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            return builder.input(Tensor.dense("x", leaf.buffer.dtype, leaf.shape))

        try:
            results = operation.op.lower(builder, *mapped((args, kwargs), array))
        except (Declined, TypeError) as error:
            raise ProgramError(f"{name} does not take these arguments: {error}") from None
        for result in leaves(results):
            is_array = isinstance(result, Array)
            buffer = _dense(result.dtype, known(result.shape), operation) if is_array else None
            operation.results.append(buffer)
        return operation, results

    def _append(self, operation: Operation) -> None:
        try:
            operation.traits = self._examiner.traits(operation)
        except Declined as declined:
            raise ProgramError(f"{operation.op.name} cannot be compiled: {declined}") from None
        self._graph.append(operation)


def _dense(dtype: DType, shape: Sequence[int], producer: Operation | None = None) -> Buffer:
    strides = packed_strides(tuple(shape), reversed(range(len(shape))))
    return Buffer(dtype, tuple(shape), strides, producer)
