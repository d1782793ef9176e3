"""A parsed program and its arguments' types and shapes become a typed program."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from einsmith.errors import ShapeError
from einsmith.ir.build import TRUE, all_of, apply, const, identity, select
from einsmith.ir.dtypes import BOOL, INT64, DType
from einsmith.ir.expr import Axis, Combine, Expr, Param, Read, Size, Tensor
from einsmith.ir.program import Program, Statement
from einsmith.ir.recurrences import ordered
from einsmith.ir.walk import find, hint, substitute
from einsmith.language.cycle_types import declare_cycle
from einsmith.language.expressions import NamedAxis, Typer, TypingContext
from einsmith.language.extents import infer_loops
from einsmith.language.parse import Parsed
from einsmith.language.ragged_axes import tests_of
from einsmith.language.ragged_statements import RaggedBinder
from einsmith.language.ranks import RANKINGS, rank_dimension, refuse_in_a_cycle, without_rank
from einsmith.language.scope import Scope
from einsmith.language.source import ProgramText, fresh_name
from einsmith.language.syntax import Choice, Element, Name, Node, Skip, descend
from einsmith.language.values import Value, category, converted, literal, parameter

_COMBINES = {
    "+": Combine.SUM,
    "*": Combine.PRODUCT,
    ">": Combine.MAX,
    "<": Combine.MIN,
    "|": Combine.MAX,
    "&": Combine.MIN,
    "argmax": Combine.ARGMAX,
    "argmin": Combine.ARGMIN,
    "top": Combine.TOP,
    "argtop": Combine.ARGTOP,
}
_BITS = ((BOOL, 0), (BOOL, 1))
"""The literals that a bool tensor takes."""
_OVER_BOOL = {Combine.SUM: Combine.MAX, Combine.PRODUCT: Combine.MIN}


def bind(
    parsed: Parsed,
    tensors: Mapping[str, Tensor],
    scalars: Mapping[str, type | Size] | None = None,
    given: Mapping[str, Tensor] | None = None,
    *,
    tf32: bool = False,
    deterministic: bool = False,
) -> Program:
    """Types `parsed` for its input `tensors` and the outputs `given` as `out=`.

    `scalars` holds bool, int or float for each scalar argument, but the value of each of
    `parsed.sizes`, which may be symbolic as a dimension may.
    """
    scalars = scalars or {}
    for name in parsed.arguments:
        if name not in (scalars if name in parsed.scalars else tensors):
            kind = "a scalar" if name in parsed.scalars else "a tensor"
            raise ShapeError(f"the argument `{name}`, {kind}, is missing")
    inputs = {name: tensors[name] for name in parsed.arguments if name not in parsed.scalars}
    parsed = parsed.for_ranks({name: len(tensor.shape) for name, tensor in inputs.items()})
    values = {name: _scalar(parsed, name, scalars[name]) for name in parsed.scalars}
    context = TypingContext(
        ProgramText(parsed.text), dict(inputs), values, is_antares=parsed.is_antares
    )
    binder = _Binder(context, given or {}, {*parsed.ranks, *parsed.scalars})
    _check_ranks(parsed, context)
    statements = binder.program(parsed)
    params = find(Param, *(expr for each in statements for expr in each.expressions))
    return Program(
        inputs=tuple(inputs.values()),
        params=tuple(sorted(params, key=lambda p: (parsed.scalars.index(p.name), p.dtype.bits))),
        statements=statements,
        outputs=tuple(context.tensors[name] for name in parsed.outputs),
        assumptions=tuple(context.assumptions.conditions),
        tf32=tf32,
        deterministic=deterministic,
        limits=tuple(context.integers.limits),
    )


def _scalar(parsed: Parsed, name: str, given: type | Size) -> Value:
    if isinstance(given, Expr):
        return Value(given, weak=True)
    if isinstance(given, type):
        if name in parsed.sizes:
            raise ShapeError(
                f"`{name}` decides an extent, so it must be an int, not {given.__name__}"
            )
        return parameter(name, given)
    if isinstance(given, float):
        return literal(given)
    if not -(2**63) <= given < 2**63:
        raise ShapeError(f"`{name}` is {given}, which does not fit in 64 bits")
    return literal(operator.index(given))


def _check_ranks(parsed: Parsed, context: TypingContext) -> None:
    for name, tensor in context.tensors.items():
        rank = parsed.ranks[name]
        if rank not in (None, len(context.shape(name))):
            assignments = (scope.assignment for scope in parsed.statements)
            nodes = descend(*(part for each in assignments for part in (each.target, each.value)))
            use = next(node for node in nodes if isinstance(node, Element) and node.tensor == name)
            message = (
                f"`{name}` is indexed in {rank} dimension{'s' * (rank != 1)}, "
                f"but its shape is {_shown(tensor.shape)}"
            )
            advice = "Give it one index for each dimension, and check the arguments' order."
            raise context.source.error(use.span, message, advice, ShapeError)


def _shown(shape: tuple[Size, ...]) -> tuple[int, ...]:
    return tuple(hint(size) for size in shape)


@dataclass
class _Binder:
    context: TypingContext
    given: Mapping[str, Tensor]
    names: set[str]
    """Those that a new tensor may not have."""
    declared: dict[str, Tensor] = field(default_factory=dict)
    """The tensors of recurrences, which are known before their statements are typed."""

    @cached_property
    def _ragged(self) -> RaggedBinder:
        return RaggedBinder(self.names)

    def program(self, parsed: Parsed) -> tuple[Statement, ...]:
        cycle_of = {name: cycle for cycle in parsed.cycles for name in cycle}

        def cycle(scope: Scope) -> Mapping[str, int] | None:
            assignment = scope.assignment
            return None if assignment.is_scatter else cycle_of.get(assignment.target.tensor)

        statements: list[Statement] = []
        for dims, run in groupby(parsed.statements, cycle):
            for scope in self._declare([*run], dims) if dims else run:
                if dims and scope.ranges and scope.assignment.operator in RANKINGS:
                    refuse_in_a_cycle(self.context.source, scope.assignment)
                statements += self.statements(scope)
                if dims and statements[-1].guard is not TRUE:
                    target = scope.assignment.target
                    message = f"a recurrence cannot keep values of `out` in `{target.tensor}`"
                    advice = "Write all of its elements, and give the initial state with `.pad`."
                    raise self.context.source.error(target.span, message, advice)
        return tuple(ordered(statements) if cycle_of else statements)

    def _declare(self, scopes: Sequence[Scope], dims: Mapping[str, int]) -> list[Scope]:
        def type_of(context: TypingContext, scope: Scope) -> DType:
            return [*_Binder(context, {}, set(self.names)).statements(scope)][-1].tensor.dtype

        sized = declare_cycle(self.context, scopes, dims, type_of)
        for target in (scope.assignment.target for scope in scopes):
            tensor = self.context.tensors[target.tensor]
            self.declared[tensor.name] = self._output(target, tensor.dtype, tensor.shape)
        return sized

    def statements(self, scope: Scope) -> Iterator[Statement]:
        loops = infer_loops(self.context, scope)
        typer = self.context.typer(loops)
        typer.conditions += tests_of(loops, scope, set(loops))
        combine = _COMBINES.get(scope.assignment.operator.partition("=")[0])
        dense = (loop.axis for name, loop in loops.items() if not scope.follows_range(name))
        if math.prod(hint(axis.extent) for axis in dense) >= 2**62:
            message = "this statement visits 2**62 points or more"
            span = scope.assignment.target.span
            raise self.context.source.error(span, message, "Check its extents.", ShapeError)
        yield from self._ragged.checks(scope, loops)
        if scope.assignment.is_scatter:
            yield self._ragged.scatter(scope, loops, self._scatter(scope, typer, combine))
        else:
            yield from self._definition(scope, typer, combine)

    def _scatter(self, scope: Scope, typer: Typer, combine: Combine | None) -> Statement:
        assignment = scope.assignment
        tensor = self.context.tensors[assignment.target.tensor]
        guard, right = _guarded(typer, assignment.value)
        indices = typer.indices(assignment.target)
        checked = typer.needs_check(assignment.target, indices, "written")
        value, dtype = typer.stored(right), tensor.dtype
        if category(value.dtype) > category(dtype) and (dtype, value.literal) not in _BITS:
            message = f"`{tensor.name}` holds {dtype}, and cannot take {value.dtype}"
            advice = f"Convert the value with `.cast({tensor.name}.dtype)`."
            raise self.context.source.error(assignment.value.span, message, advice)
        if not self.context.integers.fits(value, dtype):
            message = f"`{tensor.name}` holds {dtype}, and this number may not fit in it"
            advice = f"Use a wider tensor, or wrap the value with `.cast({tensor.name}.dtype)`."
            raise self.context.source.error(assignment.value.span, message, advice)
        if combine is Combine.SUM and value.wide and not value.weak and dtype.bits >= 32:
            value = Value(value.wide)  # as under `+=!`, a narrow product does not wrap
        narrows = not value.weak and dtype.is_float and value.dtype.bits > dtype.bits
        expr = converted(value, dtype).expr if narrows else value.to(dtype)
        if combine and dtype is BOOL:
            combine = _OVER_BOOL.get(combine, combine)
        axes = tuple(loop.axis for loop in typer.loops.values())
        indices = indices[: len(tensor.shape)]
        checked = checked and bool(indices)
        return Statement(tensor, axes, expr, combine, indices=indices, checked=checked, guard=guard)

    def _definition(
        self, scope: Scope, typer: Typer, combine: Combine | None
    ) -> Iterator[Statement]:
        assignment = scope.assignment
        folded = [loop for name, loop in typer.loops.items() if name not in scope.kept]
        axes, member = _left_side(scope, typer.loops)
        guard, right = _guarded(typer, assignment.value)
        value = typer.term(right, assignment.operator)
        dtype, rank = value.dtype, None
        if assignment.operator in RANKINGS:
            source, assumptions = self.context.source, self.context.assumptions
            along = None if scope.choices[0] in scope.ranges else typer.loops[scope.choices[0]].axis
            rank = rank_dimension(source, assumptions, assignment, axes, along)
            dtype = INT64 if combine is Combine.ARGTOP else dtype
        elif combine and combine.gives_index:
            dtype = INT64
            if not scope.ranges:
                self._require_members(scope, folded[0])
        elif combine and dtype is BOOL:
            combine = _OVER_BOOL.get(combine, combine)
        if combine:
            value = select(guard, value, identity(combine, value.dtype))
        else:
            member = all_of([member, guard])
        tensor = self._output(assignment.target, dtype, tuple(axis.extent for axis in axes))
        reduced = tuple(loop.axis for loop in folded)
        statement = Statement(tensor, axes, value, combine if reduced else None, reduced, rank=rank)
        keeps_values = tensor.name in self.given
        if scope.ranges:
            *before, last = self._ragged.definition(scope, typer.loops, statement, member)
            yield from (*before, replace(last, guard=member) if keeps_values else last)
            return
        # Two things need a statement after the fold: an argmax over a range gives a position, which
        # must become the member there; and only a sum of masked terms is 0 outside `member`.
        renumbered = bool(combine and combine.gives_index and folded[0].value is not reduced[0])
        masks_after = member is not TRUE and reduced and combine is not Combine.SUM
        if renumbered or (masks_after and (rank is not None or not keeps_values)):
            name = fresh_name(f"{tensor.name}_whole", self.names)
            whole = Tensor.dense(name, dtype, tuple(axis.extent for axis in axes))
            counted = member if rank is None else without_rank(member, axes[rank])
            yield replace(statement, tensor=whole, value=_masked(counted, value))
            value = Read(whole, axes)
            value = substitute(folded[0].value, {reduced[0]: value}) if renumbered else value
            statement = Statement(tensor, axes, value)
        if keeps_values:
            yield replace(statement, guard=member)
        else:
            yield replace(statement, value=_masked(member, value))

    def _require_members(self, scope: Scope, loop: NamedAxis) -> None:
        axis, assignment = loop.axis, scope.assignment
        if hint(axis.extent) == 0:
            message = f"`{assignment.operator}` has no result, as the axis `{axis.name}` is empty"
            advice = "Give it at least one element."
            raise self.context.source.error(assignment.operator_span, message, advice, ShapeError)
        self.context.assumptions.assume(apply("lt", 0, axis.extent))

    def _output(self, target: Element, dtype: DType, shape: tuple[Size, ...]) -> Tensor:
        name, context = target.tensor, self.context
        tensor = self.declared.get(name) or self.given.get(name) or Tensor.dense(name, dtype, shape)
        if name in self.declared:
            if not all(map(context.assumptions.equate, shape, tensor.shape)):
                message = (
                    f"`{name}` has shape {_shown(shape)} here, "
                    f"but {_shown(tensor.shape)} in the rest of its recurrence"
                )
                raise context.source.error(target.span, message, "Check its extents.", ShapeError)
        elif name in self.given:
            same_rank = len(tensor.shape) == len(shape)
            fits = same_rank and all(map(context.assumptions.equate, shape, tensor.shape))
            if tensor.dtype is not dtype or not fits:
                message = (
                    f"`{name}` is {dtype} of shape {_shown(shape)}, "
                    f"but `out` is {tensor.dtype} of shape {_shown(tensor.shape)}"
                )
                advice = "Pass an array that matches"
                advice += ", or convert with `.cast`." if fits else "."
                raise context.source.error(target.span, message, advice, ShapeError)
        context.tensors[name] = tensor
        return tensor


def _guarded(typer: Typer, right: Node) -> tuple[Expr, Node]:
    """The condition under which a right side counts, which holds from now on, and its value."""
    if not (isinstance(right, Choice) and isinstance(right.otherwise, Skip)):
        return TRUE, right
    typer.conditions.append(typer.value(right.condition).truth)
    return typer.conditions[-1], right.chosen


def _left_side(scope: Scope, loops: Mapping[str, NamedAxis]) -> tuple[tuple[Axis, ...], Expr]:
    """An axis for each dimension of the result, and the condition that an element is written."""
    axes: list[Axis] = []
    conditions, names = [loop.member for loop in loops.values()], set(loops)
    for index in scope.assignment.target.indices:
        axis = loops[index.name].axis if isinstance(index, Name) else None
        if axis is None:
            axis = Axis(fresh_name("unit", names), 1)
        elif axis in axes:
            first, axis = axis, Axis(fresh_name(axis.name, names), axis.extent)
            conditions.append(apply("eq", first, axis))
        axes.append(axis)
    return tuple(axes), all_of(conditions)


def _masked(member: Expr, value: Expr) -> Expr:
    return select(member, value, const(0, value.dtype))
