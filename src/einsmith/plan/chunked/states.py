"""Pattern matching for a recurrence whose state is a gated sum of outer products."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from einsmith.ir.build import TRUE, all_of, apply, const, select
from einsmith.ir.expr import Axis, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.recurrences import Recurrence
from einsmith.ir.walk import find, hint, rewrite_each, substitute
from einsmith.plan.chunked.form import ChunkedForm
from einsmith.plan.chunked.terms import (
    GuardedProduct,
    NotChunkable,
    expanded,
    product_of,
    sum_of,
    where,
)
from einsmith.plan.group import points

_LEAST_SIDE, _LEAST_STATE = 8, 256
"""A smaller state would fill too little of a product's tile."""
_LEAST_STEPS = 8
_MOST_PARTS, _MOST_COPIES = 3, 16
_DEEPEST_INLINED, _LONGEST_CHAIN = 60, 24


@dataclass(frozen=True)
class OuterState:
    """The tensor of `statement` is the sum of the states of `parts`, which have its axes."""

    statement: Statement
    parts: tuple[ChunkedForm, ...]

    @property
    def tensor(self) -> Tensor:
        return self.statement.tensor

    @property
    def last_step(self) -> Expr:
        return as_expr(0 if self.parts[0].is_reversed else self.parts[0].time.extent - 1)

    def places(self, read: Read) -> tuple[Expr, Expr, Expr]:
        """A read's indices along the time, the depth and the width."""
        form, indices = self.parts[0], dict(zip(self.statement.axes, read.indices, strict=True))
        return indices[form.time], indices[form.depth], indices[form.width]

    def batch(self, read: Read) -> dict[Axis, Expr]:
        """Its other indices."""
        form, pairs = self.parts[0], zip(self.statement.axes, read.indices, strict=True)
        return {a: index for a, index in pairs if a not in (form.time, form.depth, form.width)}


class PointwiseInliner:
    """Replaces the reads of some pointwise statements by their values."""

    def __init__(self, statements: Collection[Statement]) -> None:
        self.statements = {each.tensor.name: each for each in statements}
        self._values: dict[str, Expr] = {}
        self._open: set[str] = set()

    def __call__(self, value: Expr) -> Expr:
        return rewrite_each(Read, value, self._placed)

    def _placed(self, read: Read) -> Expr | None:
        if (statement := self.statements.get(name := read.tensor.name)) is None:
            return None
        if name not in self._values:
            if name in self._open or len(self._open) > _LONGEST_CHAIN:
                return None
            self._open.add(name)
            self._values[name] = self(statement.value)
            self._open.remove(name)
        if self._values[name].depth > _DEEPEST_INLINED:
            return None
        return substitute(self._values[name], dict(zip(statement.axes, read.indices, strict=True)))


def outer_states(
    cycle: Recurrence, pointwise: Collection[Statement], sums: Mapping[str, Statement]
) -> Iterator[OuterState]:
    """Each way to see the cycle as one. The `pointwise` statements and `sums` may be inlined."""
    is_short = isinstance(cycle.length, int) and cycle.length < _LEAST_STEPS
    if is_short or any(each.reduced for each in cycle.statements):
        return
    for statement in cycle.statements:
        time, name = cycle.axis(statement), statement.tensor.name
        sides = [a for a in statement.axes if a is not time and hint(a.extent) >= _LEAST_SIDE]
        if len(sides) < 2 or not statement.tensor.dtype.is_float:
            continue
        inliner = PointwiseInliner([each for each in pointwise if each.tensor.name != name])
        value = inliner(statement.value)
        if any(r.tensor.name in cycle.dim_of.keys() - {name} for r in find(Read, value)):
            continue
        # A state's last dimensions are mostly those of the outer product.
        for width, depth in itertools.combinations(sides[::-1], 2):
            if points((depth, width)) < _LEAST_STATE:
                continue
            zero = const(0, statement.tensor.dtype.computed)
            blank = ChunkedForm(time, depth, width, cycle.is_reversed, zero, zero, zero, zero, zero)
            with suppress(NotChunkable):
                yield _state(statement, value, blank, partial(_unsummed, sums, inliner))


def _unsummed(
    sums: Mapping[str, Statement], inliner: PointwiseInliner, factor: Expr
) -> tuple[Expr, tuple[Axis, ...]] | None:
    """For a read of a sum: one term, and the axes that count them."""
    if not isinstance(factor, Read) or (own := sums.get(factor.tensor.name)) is None:
        return None
    copies = tuple(Axis(f"{axis.name} of {own.tensor.name}", axis.extent) for axis in own.reduced)
    places = zip((*own.axes, *own.reduced), (*factor.indices, *copies), strict=True)
    is_empty = any(hint(axis.extent) == 0 for axis in copies)
    return None if is_empty else (substitute(inliner(own.value), dict(places)), copies)


def spans(depth: Axis, width: Axis, states: Collection[str]) -> Callable[[Expr], bool]:
    """A test for the values that are as large as a state."""

    def test(node: Expr) -> bool:
        return {depth, width} <= node.free or any(r.tensor.name in states for r in find(Read, node))

    return test


def _state(
    statement: Statement,
    value: Expr,
    blank: ChunkedForm,
    unsummed: Callable[[Expr], tuple[Expr, tuple[Axis, ...]] | None],
) -> OuterState:
    time, depth, width, dtype = blank.time, blank.depth, blank.width, blank.dtype
    is_reversed = blank.is_reversed
    first: Size = time.extent - 1 if is_reversed else 0
    before = {time: time + 1 if is_reversed else time - 1}
    old = Read(statement.tensor, statement.axes)
    is_large = spans(depth, width, [statement.tensor.name])
    olds = {substitute(each, before) for each in (old, Read(old.tensor, statement.own_indices))}
    gates, initial, sources = [], [], []
    for term in expanded(value, is_large):
        rest = replace(term, factors=tuple(each for each in term.factors if each not in olds))
        reads = find(Read, *rest.factors, *rest.conditions)
        if any(read.tensor == old.tensor for read in reads):
            raise NotChunkable
        if len(term.factors) == len(rest.factors) + 1:
            gates.append(rest.value(dtype))
        elif len(term.factors) != len(rest.factors):
            raise NotChunkable
        elif term.only_step(time) == first:
            initial.append(term.at({time: first}).value(dtype))
        else:
            sources += _sources(term, is_large, unsummed)
    is_later = apply("lt", time, first) if is_reversed else apply("lt", first, time)
    gate, one = sum_of(gates, dtype), const(1, dtype)
    gate = substitute(gate, {is_later: TRUE})
    gate = gate if gate is one else select(is_later, gate, one)
    if not gate.free.isdisjoint((depth, width)) or len(sources) > _MOST_PARTS:
        raise NotChunkable
    blank = replace(blank, gate=gate)
    parts = [_with_source(replace(blank, copies=copies), term) for term, copies in sources]
    if parts and not any(depth in each.key.free and width in each.value.free for each in parts):
        raise NotChunkable
    # A state that only decays is the gradient of one whose last step alone is read.
    parts, start = parts or [blank], sum_of(initial, dtype)
    if initial:
        start = where((apply("lt", axis, 1) for axis in parts[0].copies), start)
    return OuterState(statement, (replace(parts[0], initial=start), *parts[1:]))


def _sources(
    term: GuardedProduct,
    is_large: Callable[[Expr], bool],
    unsummed: Callable[[Expr], tuple[Expr, tuple[Axis, ...]] | None],
) -> list[tuple[GuardedProduct, tuple[Axis, ...]]]:
    """Each with the axes that it is summed over, if a few outer products were summed before."""
    large = [each for each in term.factors if is_large(each)]
    found = unsummed(large[0]) if len(large) == 1 else None
    if found is None or points(found[1]) > _MOST_COPIES:
        return [(term, ())]
    rest = replace(term, factors=tuple(each for each in term.factors if each not in large))
    return [(rest.times(each), found[1]) for each in expanded(found[0], is_large)]


def _with_source(form: ChunkedForm, term: GuardedProduct) -> ChunkedForm:
    sides = {form.depth, form.width}
    if all_of(term.conditions).free & sides or any(sides <= each.free for each in term.factors):
        raise NotChunkable

    def side(axes: set[Axis]) -> Expr:
        own = [each for each in term.factors if each.free & sides == axes]
        value = product_of(own, form.dtype)
        # A guard must hide what is not finite in any of the three.
        return where(term.conditions, value) if own else value

    narrow = term.narrow if term.narrow and term.narrow.bits == 16 else None
    key, value = side({form.depth}), side({form.width})
    return replace(form, weight=side(set()), key=key, value=value, narrow=narrow)
