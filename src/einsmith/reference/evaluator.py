"""The reference evaluator: a program's meaning, worked out in float64 with NumPy."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einsmith.errors import is_bad_index
from einsmith.ir.build import TRUE, identity, select
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Combine, Const, Expr, Read, Size, Sym, Tensor
from einsmith.ir.factors import factors_of, is_product, unwidened
from einsmith.ir.program import Program, Statement
from einsmith.ir.recurrences import Recurrence, sections
from einsmith.ir.walk import evaluate_size, walk
from einsmith.reference.accuracy import Bounded, after_rounding, distance, precision
from einsmith.reference.folds import (
    UFUNCS,
    FoldBlock,
    accumulation_error,
    bounded_sum,
    counts_a_nan,
    fold,
    merge,
)
from einsmith.reference.frames import Evaluator, Frame, Held, SampledRegion, clipped, out_of_bounds
from einsmith.reference.outer_products import OPERAND_ROUNDINGS, new_terms, operand_type
from einsmith.reference.pointwise import Array, held_as
from einsmith.reference.ragged import fold_members, ragged_loops, scatter_points
from einsmith.reference.ranks import ranked

_TF32_ROUNDOFF = 2.0**-11
_TF32_LARGEST = (2 - 2.0**-10) * 2.0**127
_IN_A_ROW = 256
_NARROW_IN_A_ROW = 4096
"""A sum may drift as so many terms in a row do, unless a matrix unit could take it."""
_POSITION = Sym("position of the step", 2**31)


def evaluate(program: Program, values: Mapping[str, Any]) -> dict[str, Array]:
    """Every tensor that the program writes: floats as float64, the others in their own type.

    `values` holds the inputs and scalar arguments, and the old contents of any output that is
    only partly written. None of them is changed.
    """
    run = Evaluation(program, values)
    run.execute_all()
    return {
        each.tensor.name: run.tensors[each.tensor.name].value[0, ...] for each in program.statements
    }


def _symbol_values(program: Program, values: Mapping[str, Any]) -> dict[str, int]:
    """Each symbol's value: a dimension of an array where one has it, else its hint."""
    symbols: dict[str, int] = {}
    for tensor in (*program.inputs, *program.outputs, *(s.tensor for s in program.statements)):
        actual = np.shape(values[tensor.name]) if tensor.name in values else None
        for dim, size in enumerate(tensor.shape):
            if isinstance(size, Sym):
                symbols.setdefault(size.name, size.hint if actual is None else actual[dim])
    return symbols


@dataclass
class Evaluation:
    """The tensors of one evaluation so far."""

    program: Program
    values: Mapping[str, Any]
    tracks: bool = False
    """Whether to work out errors."""
    stored: Collection[str] | None = None
    """The results that a kernel rounds to their type. None if it may round any."""
    tensors: dict[str, Held] = field(init=False)

    def __post_init__(self) -> None:
        self.symbols = _symbol_values(self.program, self.values)
        names = [tensor.name for tensor in self.program.inputs if tensor.name in self.values]
        self.tensors = {name: Held.of(self.values[name]) for name in names}
        self._masked: set[str] = set()
        self._outer: set[str] = set()
        for each in self.program.statements:
            if each.combine is None and self._holds_outer_product(each):
                self._outer.add(each.tensor.name)
            if each.combine is None and self._has_guard(each.value):
                self._masked.add(each.tensor.name)

    def size(self, size: Size) -> int:
        return evaluate_size(size, self.symbols)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.size, tensor.shape))

    def frame(self, statement: Statement, region: SampledRegion) -> Frame:
        """The points that `statement` visits to give `region`, which is whole for a scatter."""
        listed = {statement.axes[dim]: points for dim, points in region.points().items()}
        axes = tuple(axis for axis in (*statement.axes, *statement.reduced) if axis not in listed)
        ranges = (range(self.size(axis.extent)) for axis in axes)
        return Frame(listed, axes, (range(len(region.keys)), *ranges))

    def evaluator(self, frame: Frame) -> Evaluator:
        return Evaluator(frame, self.tensors, self.values, self.symbols, self.tracks)

    def execute_all(self) -> None:
        for section in sections(self.program.statements):
            if isinstance(section, Recurrence):
                self.execute_steps(section)
            else:
                self.execute(section)

    def execute_steps(
        self, recurrence: Recurrence, regions: Mapping[str, SampledRegion] | None = None
    ) -> None:
        """A region may sample only dimensions along which the recurrence is independent."""
        length, members = self.size(recurrence.length), []
        for statement, dim in zip(recurrence.statements, recurrence.dims, strict=True):
            tensor, part = statement.tensor, recurrence.at(statement, _POSITION)
            region = (regions or {}).get(tensor.name) or SampledRegion(self.shape(tensor))
            shape = (len(region.keys), *(region.shape[each] for each in region.whole))
            value = np.zeros(shape, held_as(tensor.dtype))
            held = Held(region, value, np.zeros(shape) if self.tracks else None)
            self.tensors[tensor.name] = held
            before: list[Any] = [slice(None)] * (1 + region.whole.index(dim))
            members.append((part, self.frame(part, region.without(dim)), held, before))
        rounded = operand_type(recurrence, self._outer, self.program.tf32)
        sources = {part: new_terms(recurrence, part) for part, *_ in members if rounded}
        with np.errstate(all="ignore"):
            for position in range(length)[:: -1 if recurrence.is_reversed else 1]:
                self.symbols[_POSITION.name] = position
                for part, frame, held, before in members:
                    result = self._define(part, frame)
                    held.value[*before, position] = result.value
                    if held.error is not None:
                        slack = _after_a_step(result, part).slack
                        if rounded and part.tensor.dtype.is_float:
                            slack = slack + _as_operand(self._define(sources[part], frame), rounded)
                        held.error[*before, position] = slack
            for part, _, held, _ in members if self.tracks else ():
                name, result = part.tensor.name, Bounded(held.value, held.error)
                if part.tensor.dtype.is_narrow_float and (
                    self.stored is None or name in self.stored
                ):
                    result = after_rounding(result, part.tensor.dtype)
                error = result.error if result.slack.any() else None
                self.tensors[name] = Held(held.region, held.value, error)

    def execute(self, statement: Statement, region: SampledRegion | None = None) -> None:
        tensor = statement.tensor
        region = region or SampledRegion(self.shape(tensor))
        frame = self.frame(statement, region)
        with np.errstate(all="ignore"):
            result = (self._scatter if statement.is_scatter else self._define)(statement, frame)
            is_stored = self.stored is None or tensor.name in self.stored
            if self.tracks and tensor.dtype.is_narrow_float and is_stored:
                result = after_rounding(result, tensor.dtype)
            if statement.guard is not TRUE and not statement.is_scatter:
                result = self._guarded(statement, frame, result)
        if is_bad_index(statement.fault) and result.value.any():
            raise IndexError(statement.fault)
        error = result.error if result.slack.any() else None
        self.tensors[tensor.name] = Held(region, result.value, error)

    def _define(self, statement: Statement, frame: Frame) -> Bounded:
        if loops := ragged_loops(statement):
            return fold_members(self, statement, frame, loops, self._define)
        combine, dtype = statement.combine, statement.tensor.dtype
        kept = len(frame.ranges) - len(statement.reduced)
        shape, length = frame.shape[:kept], math.prod(frame.shape[kept:])
        start = identity(combine, dtype).value if combine else 0
        value = np.full(shape, start, held_as(dtype))
        error = np.zeros(shape) if self.tracks else None
        roots = self._operands(statement) if combine is Combine.SUM else [statement.value]
        most = _NARROW_IN_A_ROW if dtype.is_narrow_float else _IN_A_ROW
        is_blocked = not is_product(statement) and not self._reads_outer_product(statement)
        in_a_row = min(length, most) if is_blocked else length
        takes_rows = statement.rank is not None or bool(combine and combine.gives_index)
        for piece in frame.pieces(roots, kept, splits_rest=not takes_rows):
            evaluator, block = self.evaluator(piece), FoldBlock(piece.shape, kept, length, in_a_row)
            live = evaluator(statement.guard).value
            terms = [evaluator(root, live) for root in roots]
            place = piece.slices[:kept]
            if combine is None:
                part = terms[0]
            elif statement.rank is not None:
                part = ranked(
                    combine, terms[0], length, piece.values(statement.axes[statement.rank])
                )
            elif combine is not Combine.SUM:
                part = fold(block, combine, terms[0], dtype, self.tracks)
            elif self.tracks:
                part = self._sum(block, statement, roots, terms)
            else:
                part = Bounded(block.total(dtype, *(term.value for term in terms)))
            if combine and any(span.start for span in piece.ranges[kept:]):
                earlier = Bounded(value[place], None if error is None else error[place])
                part = merge(combine, earlier, part, dtype)
            value[place] = part.value
            if error is not None:
                error[place] = part.slack
        return Bounded(value, error)

    def _operands(self, statement: Statement) -> list[Expr]:
        """A sum's factors. Where they may be rounded, a guard around them all goes on each."""
        may_round = statement.tensor.dtype.is_narrow_float or self.program.tf32
        match statement.value:
            case Apply("select", (condition, term, Const(0) as zero)) if self.tracks and may_round:
                return [select(condition, factor, zero) for factor in factors_of(term)]
        return factors_of(statement.value)

    def _sum(
        self, block: FoldBlock, statement: Statement, roots: list[Expr], terms: list[Bounded]
    ) -> Bounded:
        """A matrix unit takes its operands rounded to their types, in any grouping."""
        dtype = statement.tensor.dtype
        if not dtype.is_float or sum(bool(root.free) for root in roots) < 2:
            return bounded_sum(block, terms, dtype, float8=False)
        operands = []
        for root, term in zip(roots, terms, strict=True):
            source = unwidened(root, as_operand=True)
            held = self.tensors[source.tensor.name].value if isinstance(source, Read) else None
            is_rounded = held is not None and held.dtype == source.dtype.numpy
            if root.free & set(statement.reduced):
                if source.dtype.is_narrow_float and not is_rounded:
                    term = after_rounding(term, source.dtype)
                if self.program.tf32 and source.dtype is FLOAT32:
                    term = _as_tf32(term)
            operands.append(term)
        regroups = len(roots) > 2 and dtype.is_narrow_float
        if regroups:
            operands[0] = _relative(operands[0], 2 * precision(dtype).roundoff)
        float8 = any(unwidened(root, as_operand=True).dtype.bits == 8 for root in roots)
        result = bounded_sum(block, operands, dtype, float8)
        for term in terms if regroups else ():
            # A product of the other factors may underflow, and then be scaled by this one.
            scale = block.contract(np.nan_to_num(np.abs(term.value), posinf=0.0))
            result = Bounded(result.value, result.slack + precision(dtype).tiny * scale)
        nans, guarded = np.isnan(result.value), [*map(self._has_guard, roots)]
        if any(guarded) and nans.any():
            # A term that a guard zeroes may be skipped, though its other factor is not finite.
            unsure = nans & ~counts_a_nan(block, terms, guarded)
            result = Bounded(result.value, np.where(unsure, np.inf, result.slack))
        return result

    def _holds_outer_product(self, statement: Statement) -> bool:
        """Whether a sum of the statement's values could be a matrix product."""
        spans = [read.free for read in statement.reads]
        is_outer = any(a - b and b - a and a & b for a in spans for b in spans)
        return is_outer or self._reads_outer_product(statement)

    def _reads_outer_product(self, statement: Statement) -> bool:
        return any(read.tensor.name in self._outer for read in statement.reads)

    def _has_guard(self, value: Expr) -> bool:
        """Whether a condition chooses `value`, here or in a statement that it reads."""
        return any(
            node.tensor.name in self._masked
            if isinstance(node, Read)
            else isinstance(node, Apply) and node.name == "select"
            for node in walk(value)
        )

    def _guarded(self, statement: Statement, frame: Frame, result: Bounded) -> Bounded:
        """`result` where the statement's guard holds, and the tensor's old values elsewhere."""
        kept = result.value.ndim
        outer = Frame(frame.listed, frame.axes[: kept - 1], frame.ranges[:kept])
        tensor, evaluator = statement.tensor, self.evaluator(outer)
        old = np.zeros((), result.value.dtype)
        if tensor.name in self.values and result.value.size:
            self.tensors[tensor.name] = Held.of(self.values[tensor.name])
            old = evaluator(Read(tensor, statement.axes)).value
        written = evaluator(statement.guard).value
        error = np.where(written, result.slack, 0.0) if self.tracks else None
        return Bounded(np.where(written, result.value, old), error)

    def _scatter(self, statement: Statement, frame: Frame) -> Bounded:
        tensor, combine = statement.tensor, statement.combine
        held = self.tensors[tensor.name]
        state = _Scattered(held, tensor.dtype, combine, self.tracks)
        if loops := ragged_loops(statement):
            frame, state.is_known = scatter_points(self, statement, loops)
        for piece in frame.pieces(statement.expressions, len(frame.ranges), splits_rest=True):
            evaluator = self.evaluator(piece)
            live = np.broadcast_to(evaluator(statement.guard).value, piece.shape)
            indices = [evaluator(index, live) for index in statement.indices or ()]
            arrays = [index.value for index in indices]
            outside = clipped(arrays, held.region.shape)[1]
            if outside is not None and (outside & live).any():
                raise out_of_bounds(tensor.name, held.region.shape, arrays, outside & live)
            term = evaluator(statement.value, live)
            flat = SampledRegion(held.region.shape, tuple(range(len(arrays)))).key(arrays)
            parts = (flat, term.value, term.slack)
            state.update(*(np.broadcast_to(part, piece.shape)[live] for part in parts))
            state.is_known &= not any(index.slack.any() for index in indices)
        return state.result()


class _Scattered:
    """A scatter's target as flat arrays, with what its error is worked out from."""

    def __init__(self, held: Held, dtype: DType, combine: Combine | None, tracks: bool) -> None:
        self.shape, self.dtype, self.combine, self.tracks = held.value.shape, dtype, combine, tracks
        self.value = held.value.astype(held_as(dtype), order="C").reshape(-1)
        self.is_known = True
        if tracks:
            self.error = np.zeros(self.value.size) if held.error is None else held.error.flatten()
            self.count = np.zeros(self.value.size, np.int64)
            self.magnitude = np.abs(self.value.astype(np.float64))

    def update(self, at: Array, terms: Array, errors: Array) -> None:
        earlier = self.value[at]
        if self.combine:
            UFUNCS[self.combine].at(self.value, at, terms)
        else:
            self.value[at] = terms
        if not self.tracks:
            return
        if self.combine is Combine.SUM:
            np.add.at(self.error, at, errors)
            np.add.at(self.magnitude, at, np.abs(terms.astype(np.float64)))
        elif self.combine:
            np.maximum.at(self.error, at, errors)
        else:
            # Any of the values written to one place may be the one that stays.
            last, again = self.value[at], self.count[at] > 0
            self.error[at] = np.where(again, self.error[at] + distance(earlier, last), 0.0)
            np.maximum.at(self.error, at, errors + distance(terms, last))
        np.add.at(self.count, at, 1)

    def result(self) -> Bounded:
        value = self.value.reshape(self.shape)
        if not self.tracks:
            return Bounded(value)
        error, dtype = self.error, self.dtype
        if self.combine is Combine.SUM and dtype.is_float:
            added = accumulation_error(self.value, self.magnitude, self.count, self.count, dtype)
            if dtype.is_narrow_float:
                # An atomic addition rounds the term, and then the total, to the tensor's type.
                limits, steps = precision(dtype), 1 + np.minimum(self.count, 2 * self.count**0.5)
                added = added + steps * (limits.roundoff * self.magnitude + limits.tiny)
            error = error + np.where((self.count > 0) & np.isfinite(self.value), added, 0.0)
        return Bounded(value, (error if self.is_known else error + np.inf).reshape(self.shape))


def _after_a_step(result: Bounded, statement: Statement) -> Bounded:
    """A reduction may be stored. A parallel scan composes steps, and so rounds other products."""
    dtype = statement.tensor.dtype
    if statement.reduced and dtype.is_narrow_float:
        return after_rounding(result, dtype)
    return after_rounding(result, dtype.computed, 2) if dtype.is_float else result


def _as_operand(terms: Bounded, dtype: DType) -> Array:
    limits, size = precision(dtype), np.nan_to_num(np.abs(terms.value), posinf=0.0)
    return np.asarray(OPERAND_ROUNDINGS * (limits.roundoff * size + limits.tiny * (size > 0)))


def _as_tf32(term: Bounded) -> Bounded:
    """A subnormal keeps fewer digits, and the largest float32 values round to infinity."""
    size = np.nan_to_num(np.abs(term.value), posinf=0.0)
    added = _TF32_ROUNDOFF * np.maximum(size, 2.0**-126 * (size > 0))
    return Bounded(term.value, term.slack + np.where(size > _TF32_LARGEST, np.inf, added))


def _relative(term: Bounded, roundoff: float) -> Bounded:
    size = np.nan_to_num(np.abs(term.value), posinf=0.0)
    return Bounded(term.value, term.slack + roundoff * size)
