"""Branches and loops. A graph has neither: a branch is chosen or both run, and a loop unrolls."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from einsmith.errors import ProgramError, ShapeError
from einsmith.graph.values import View
from einsmith.onnx.context import NodeContext, axis_of
from einsmith.onnx.converters.arithmetic import OPERATORS
from einsmith.onnx.limits import MAX_TESTED_STEPS, LimitError, within
from einsmith.onnx.registry import converts
from einsmith.onnx.structure import OnnxGraph
from einsmith.onnx.values import OnnxTensor, OnnxValue
from einsmith.ops.array import Declined, require

Axes = Sequence[int] | None
_CHECKING = (
    *("gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd", "write_cache"),
    *("reverse_sequence", "max_unpool", "roi_align"),
)


def _truth(c: NodeContext, x: OnnxValue) -> bool:
    require(isinstance(x, OnnxTensor), "its condition is not a tensor")
    assert isinstance(x, OnnxTensor)
    return bool(c.real(x))


def _is_from_data(c: NodeContext, condition: OnnxTensor) -> bool:
    """One that is itself an input, such as a flag for a cache, gets a build for each value."""
    view = condition.content
    if not isinstance(view, View) or view.buffer.producer is None:
        return False
    return not c.graph.builder.is_constant(view)


@converts("If")
def branch(
    c: NodeContext, condition: OnnxTensor, *, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> Any:
    if _is_from_data(c, condition):
        checks = _checks(c)
        try:
            pairs = [*zip(c.subgraph(then_branch, []), c.subgraph(else_branch, []), strict=True)]
        except LimitError:
            raise
        except (Declined, ProgramError, ShapeError):  # perhaps only the branch that is not taken
            pairs = []
        if pairs and checks == _checks(c) and all(_are_alike(c, *pair) for pair in pairs):
            return [c.apply(OPERATORS["Where"], c.scalar(condition), *pair) for pair in pairs]
    return c.subgraph(then_branch if _truth(c, condition) else else_branch, [])


def _checks(c: NodeContext) -> int:
    """How many operations can fail at run time. A branch that is not taken must not."""
    return sum(c.graph.calls[name] for name in _CHECKING)


def _are_alike(c: NodeContext, x: OnnxValue, y: OnnxValue) -> bool:
    if not isinstance(x, OnnxTensor) or not isinstance(y, OnnxTensor):
        return False
    return x.element == y.element and not x.element.is_widened and c.same_shape(x.shape, y.shape)


def _stacked(c: NodeContext, rows: Sequence[OnnxValue], axis: int) -> OnnxTensor:
    tensors = [x for x in rows if isinstance(x, OnnxTensor)]
    require(len(tensors) == len(rows), "it scans out something that is no tensor")
    return c.stack(tensors, axis_of(axis, tensors[0].ndim + 1))


def _columns(c: NodeContext, rows: list[list[OnnxValue]], axes: Axes, is_empty: bool) -> list[Any]:
    """A loop of no steps has run its body once, for the shapes alone."""
    columns = [*zip(*rows, strict=True)]
    stacks = zip(columns, axes or [0] * len(columns), strict=True)
    whole = [(_stacked(c, column, axis), axis) for column, axis in stacks]
    return [c.narrow(x, axis % x.ndim, 0, 0) if is_empty else x for x, axis in whole]


@converts("Loop")
def loop(
    c: NodeContext,
    trips: OnnxTensor | None = None,
    condition: OnnxTensor | None = None,
    *initial: OnnxValue,
    body: OnnxGraph,
) -> Any:
    require(trips or condition, "it has neither a count nor a condition, and never ends")
    most, state, rows = c.fixed(c.size(trips)) if trips else None, list(initial), []
    going: OnnxValue = condition or OnnxTensor.of(np.True_)
    tested: set[View] = set()
    for step in count():
        if condition and isinstance(going, OnnxTensor) and isinstance(going.content, View):
            tested.add(going.content)
            within(len(tested), MAX_TESTED_STEPS, "the number of a loop's tests of data")
        try:
            is_over = (most is not None and step >= most) or (condition and not _truth(c, going))
        except ProgramError as error:
            raise Declined(f"a condition that depends on data is not supported ({error})") from None
        if is_over and (step or len(body.outputs) == 1 + len(state)):
            break
        going, *results = c.subgraph(body, [OnnxTensor.of_sizes(c.steps(step)), going, *state])
        rows.append(results[len(state) :])
        if is_over:
            break
        state = results[: len(state)]
    return [*state, *_columns(c, rows, None, is_empty=step == 0)]


@converts("Scan")
def scan(
    c: NodeContext,
    *inputs: OnnxTensor,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: Axes = None,
    scan_input_directions: Axes = None,
    scan_output_axes: Axes = None,
    scan_output_directions: Axes = None,
) -> Any:
    require(c.opset > 8, "its form in opset 8 is not supported")
    require(0 < num_scan_inputs <= len(inputs), "it scans more inputs than it has, or none")
    state: list[Any] = list(inputs[:-num_scan_inputs])
    zeros = [0] * num_scan_inputs
    given = zip(inputs[len(state) :], scan_input_axes or zeros, strict=True)
    scanned = [c.move(x, axis_of(axis, x.ndim), 0) for x, axis in given]
    length, rows = c.steps(scanned[0].shape[0]), []
    require(all(c.holds("eq", x.shape[0], length) for x in scanned), "its inputs differ in length")
    for step in range(max(length, 1)):
        slices = [
            c.select(x, 0, length - 1 - step if back else step)
            if length
            else c.full(x.shape[1:], 0, x)
            for x, back in zip(scanned, scan_input_directions or zeros, strict=True)
        ]
        results = c.subgraph(body, [*state, *slices])
        rows.append(results[len(state) :])
        state = results[: len(state)] if length else state
    for at, back in enumerate(scan_output_directions or ()):
        for row, value in zip(rows, [row[at] for row in rows[:: -1 if back else 1]], strict=True):
            row[at] = value
    return [*state, *_columns(c, rows, scan_output_axes, is_empty=length == 0)]
