"""What a right kernel may give at some points, worked out from only the terms that they need."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.ir.expr import Axis, Combine, Expr, Read
from einsmith.ir.factors import factors_of
from einsmith.ir.program import Program, Statement
from einsmith.ir.recurrences import Recurrence, members, recurrences, sections
from einsmith.ir.walk import hint, walk
from einsmith.reference.accuracy import distance
from einsmith.reference.evaluator import Evaluation
from einsmith.reference.frames import Frame, Held, SampledRegion, clipped
from einsmith.reference.pointwise import Array, held_as
from einsmith.reference.ragged import usual_extents

_SECONDS_PER_STATEMENT = 5e-4
_SECONDS_PER_READ = 1e-8
_SECONDS_PER_OPERATION = 6e-8
_SECONDS_PER_PRODUCT = 2e-10
_MAX_LISTED = 2**21


@dataclass(frozen=True)
class Expected:
    value: Array
    error: Array
    """How far off a right result may be. It is infinite where the program fixes no result."""

    def accepts(self, got: Any) -> Array:
        """Whether each element of `got` is right."""
        got = np.asarray(got).astype(self.value.dtype)
        with np.errstate(all="ignore"):
            gap = distance(got, self.value)
        if self.value.dtype.kind != "f":
            gap = np.maximum(gap, got != self.value)
        return np.asarray(gap <= self.error)


def expect(program: Program, values: Mapping[str, Any]) -> dict[str, Expected]:
    """Every output and scatter target, whole."""
    run = Evaluation(program, values, tracks=True)
    run.execute_all()
    scattered = [each.tensor for each in program.statements if each.is_scatter]
    names = [tensor.name for tensor in (*program.outputs, *scattered)]
    return {name: _expected(run.tensors[name], (0, ...)) for name in names}


def sample(
    program: Program,
    values: Mapping[str, Any],
    name: str,
    points: Array,
    known: Mapping[str, Any] | None = None,
    stored: Collection[str] | None = None,
) -> Expected:
    """The tensor `name` at `points`, which has a row of indices for each.

    The `known` intermediates are taken as they are. Where `stored` is given, only those other
    intermediates, and the operands of contractions, may have been rounded to their types.
    """
    known = {each: (known or {})[each] for each in _cuts(program, name, known or ())}
    run = Evaluation(
        program, values, tracks=True, stored=None if stored is None else {name, *stored}
    )
    run.tensors |= {each: Held.of(array) for each, array in known.items()}
    tensor = next(each.tensor for each in program.statements if each.tensor.name == name)
    if not len(points):
        return Expected(np.zeros(0, held_as(tensor.dtype)), np.zeros(0))
    columns = dict(enumerate(np.asarray(points, np.int64).T))
    wanted: dict[str, list[dict[int, Array]]] = {name: [columns]}
    scattered = _scattered(program)
    produced = {each.tensor.name for each in program.statements} - scattered - set(known)
    steps: list[tuple[Statement | Recurrence, dict[str, SampledRegion]]] = []
    for section in reversed(sections(program.statements)):
        own = [each.tensor for each in members(section)]
        requests: dict[str, list[dict[int, Array]]] = {
            each.name: [{}] if each.name in scattered else wanted[each.name]
            for each in own
            if each.name in wanted and each.name not in known
        }
        if not requests:
            continue
        if isinstance(section, Recurrence):
            requests = _independent_requests(section, requests)
        regions = {each.name: _covering(run.shape(each), requests[each.name]) for each in own}
        steps.append((section, regions))
        for statement in members(section):
            frame = run.frame(statement, regions[statement.tensor.name])
            for read in statement.reads:
                request = _request(run, frame, read) if read.tensor.name in produced else {}
                wanted.setdefault(read.tensor.name, []).append(request)
    for section, regions in reversed(steps):
        if isinstance(section, Recurrence):
            run.execute_steps(section, regions)
        else:
            run.execute(section, regions[section.tensor.name])
    held = run.tensors[name]
    rows = np.searchsorted(held.region.keys, held.region.key(columns))
    rows = np.broadcast_to(rows, len(points))
    return _expected(held, (rows, *(columns[dim] for dim in held.region.whole)))


def sample_cost(program: Program, name: str, count: int, known: Collection[str] = ()) -> float:
    """About how many seconds `sample` takes for `count` points, beside `stepping_cost`."""
    cuts, seconds = _cuts(program, name, known), 0.0
    scattered = _scattered(program)
    boxes: dict[str, dict[int, int]] = {name: {}}
    cycles = {name: each for each in recurrences(program.statements) for name in each.dim_of}
    for statement in reversed(program.statements):
        target = statement.tensor.name
        if (cycle := cycles.get(target)) and statement is cycle.statements[-1]:
            _widen_boxes(cycle, boxes, cuts)
        if target not in boxes or target in cuts:
            continue
        extents = usual_extents(statement)
        widths = dict(extents)
        if target not in scattered:
            widths |= {axis: boxes[target].get(dim, 1) for dim, axis in enumerate(statement.axes)}
        rows = min(count, math.prod(extents.values()) // max(math.prod(widths.values()), 1))
        is_sum = statement.combine is Combine.SUM and not statement.is_scatter
        roots = factors_of(statement.value) if is_sum else statement.expressions
        seconds += _SECONDS_PER_STATEMENT + _SECONDS_PER_PRODUCT * rows * math.prod(widths.values())
        for node in walk(*roots):
            listed = any(widths[axis] < extents[axis] for axis in node.free)
            elements = math.prod(widths[axis] for axis in node.free) * (rows if listed else 1)
            cheap = node.is_index or isinstance(node, Read)
            seconds += elements * (_SECONDS_PER_READ if cheap else _SECONDS_PER_OPERATION)
        seconds += _SECONDS_PER_OPERATION * math.prod(widths[a] for a in statement.axes) * rows
        for read in statement.reads:
            box = boxes.setdefault(read.tensor.name, {})
            for dim, (index, size) in enumerate(zip(read.indices, read.tensor.shape, strict=True)):
                width = math.prod(widths[axis] for axis in index.free)
                whole = _takes_whole(index, width, hint(size))
                box[dim] = max(box.get(dim, 1), hint(size) if whole else width)
    return seconds


def step_count(program: Program) -> int:
    """The steps of its recurrences, times their statements. The reference takes each in turn."""
    return sum(hint(each.length) * len(each.statements) for each in recurrences(program.statements))


def stepping_cost(program: Program) -> float:
    """About how many seconds those add to a sample of any size."""
    return _SECONDS_PER_STATEMENT * step_count(program)


def _widen_boxes(cycle: Recurrence, boxes: dict[str, dict[int, int]], cuts: set[str]) -> None:
    """Makes each member's box whole where values move."""
    wanted = [name for name in cycle.dim_of if name in boxes and name not in cuts]
    if not wanted:
        return
    widths = [max(boxes[name].get(dims[name], 1) for name in wanted) for dims in cycle.independent]
    for tensor in (each.tensor for each in cycle.statements):
        boxes[tensor.name] = dict(enumerate(map(hint, tensor.shape)))
        for dims, width in zip(cycle.independent, widths, strict=True):
            boxes[tensor.name][dims[tensor.name]] = width


def _independent_requests(
    cycle: Recurrence, requests: Mapping[str, list[dict[int, Array]]]
) -> dict[str, list[dict[int, Array]]]:
    """What every member must give: the same points along the independent axes, and all else."""
    asked = [(name, request) for name, own in requests.items() for request in own]
    thin = [dims for dims in cycle.independent if all(dims[n] in request for n, request in asked)]
    return {
        member: [{dims[member]: request[dims[name]] for dims in thin} for name, request in asked]
        for member in cycle.dim_of
    }


def _scattered(program: Program) -> set[str]:
    return {each.tensor.name for each in program.statements if each.is_scatter}


def _cuts(program: Program, name: str, known: Collection[str]) -> set[str]:
    """The known tensors at which evaluation may start. A scatter's target has several values, and
    a recurrence is worked out whole."""
    cuts = set(known) - _scattered(program) - {name}
    for cycle in recurrences(program.statements) if cuts else ():
        cuts -= set() if cuts.issuperset(cycle.dim_of) else set(cycle.dim_of)
    return cuts


def _expected(held: Held, key: tuple[Any, ...]) -> Expected:
    value = held.value[key]
    return Expected(value, np.zeros(value.shape) if held.error is None else held.error[key])


def _takes_whole(index: Expr, width: int, size: int) -> bool:
    """Whether a dimension is worked out whole: data indexes it, or `width` covers most of it."""
    return not index.is_index or 2 * width > size


def _request(run: Evaluation, frame: Frame, read: Read) -> dict[int, Array]:
    """The indices that `read` takes over `frame`, in the dimensions that it covers thinly."""

    def width(axes: Collection[Axis]) -> int:
        return math.prod(frame.shape[dim] for dim in set(map(frame.dim, axes)) - {0})

    listed = {
        dim: index
        for dim, (index, size) in enumerate(zip(read.indices, read.tensor.shape, strict=True))
        if not _takes_whole(index, width(index.free), run.size(size))
    }
    axes = {axis for index in listed.values() for axis in index.free}
    if 0 in frame.shape or width(axes) * frame.shape[0] > _MAX_LISTED:
        return {}
    evaluator, shape = run.evaluator(frame), run.shape(read.tensor)
    with np.errstate(all="ignore"):
        arrays = [evaluator(index).value for index in listed.values()]
    inside = np.broadcast_arrays(*clipped(arrays, [shape[dim] for dim in listed])[0])
    return {dim: array.ravel() for dim, array in zip(listed, inside, strict=True)}


def _covering(shape: tuple[int, ...], requests: list[dict[int, Array]]) -> SampledRegion:
    """A region that holds the points of every request; the whole tensor, if they are most of it."""
    sampled = tuple(dim for dim in range(len(shape)) if all(dim in each for each in requests))
    if not sampled or 0 in shape:
        return SampledRegion(shape)
    layout = SampledRegion(shape, sampled)
    keys = np.unique(np.concatenate([layout.key(each) for each in requests]))
    is_most = 2 * len(keys) > math.prod(shape[dim] for dim in sampled)
    return SampledRegion(shape) if is_most else SampledRegion(shape, sampled, keys)
