"""Folds of a product's scores over ranges, as in packed attention, become masks for a chain.

    z[I] +=! exp(s[I, J] - m[I]) where J in range(a[I], b[I])
    ->   raw[I] +=! exp(s[I, J].when(a[I] <= J < b[I], -inf) - m[I]);  z = raw.when(a[I] < b[I], 0)

That is the online softmax's spelling. The chain then visits only the tiles that its rows reach.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from einsmith.ir.build import (
    FALSE,
    TRUE,
    apply,
    conjuncts,
    const,
    identity,
    is_finite,
    promote,
    select,
)
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Fold, Read, Tensor
from einsmith.ir.factors import has_reuse
from einsmith.ir.program import Statement
from einsmith.ir.ragged import (
    LONGEST_RANGE,
    OWNER,
    AxisRange,
    GuardedTerm,
    as_comparisons,
    conditions_of,
    guarded_by,
    has_memberships,
    member,
    unchecked,
)
from einsmith.ir.walk import find, hint, rewrite_each, substitute, walk
from einsmith.language.source import fresh_name
from einsmith.plan.algebra import Factor, assume, combined, factors, multiply, scaled
from einsmith.plan.group import points
from einsmith.plan.range_blocks import RangeBlocks

_DEEPEST_INLINED = 40
_LEAST_SIDE = 8


class RaggedScores:
    def __init__(
        self,
        statements: Sequence[Statement],
        names: set[str],
        add: Callable[[Statement], None],
        add_dense: Callable[[Statement], None],
    ) -> None:
        self._names, self._add, self._add_dense = names, add, add_dense
        self._changed = {each.tensor for each in statements if each.is_scatter}
        self._blocks = RangeBlocks(names, add, self._changed)
        self._products: dict[Tensor, set[int]] = {}
        """For each product, the dimensions that only one of its operands has."""
        self._scores: set[Tensor] = set()
        """The products, and their pointwise functions."""
        self._inlined: dict[Tensor, Statement] = {}
        """Those functions, and the statements that only mask a tensor."""
        self._tops: dict[Tensor, Statement] = {}
        """The maxima of masked scores."""
        self._supports: dict[Tensor, Statement] = {}
        """For scores that are 0 outside some ranges, the conditions as a statement's value."""

    def note(self, statement: Statement) -> None:
        """Takes each statement that has no ragged loop."""
        tensor, reads = statement.tensor, [read.tensor for read in statement.reads]
        if statement.guard is not TRUE or not self._changed.isdisjoint([tensor, *reads]):
            return
        if statement.combine and not statement.is_scatter:
            if has_reuse(Fold(statement.combine, statement.reduced, statement.value)):
                operands = [r.free for r in statement.reads if r.free & set(statement.reduced)]
                batch = frozenset.intersection(*operands)
                self._products[tensor] = {d for d, a in enumerate(statement.axes) if a not in batch}
                self._scores.add(tensor)
            return
        is_score = not self._scores.isdisjoint(reads)
        self._scores |= {tensor} if is_score else set()
        conditions, rest = conditions_of(statement.value, const(0, tensor.dtype))
        if is_score and has_memberships(*(support := self._support(statement.value))):
            self._supports[tensor] = replace(statement, value=guarded_by(support, TRUE, FALSE))
        if is_score or (conditions and (isinstance(rest, Read) or rest is TRUE)):
            value = self._inline(as_comparisons(statement.value))
            if value.depth <= _DEEPEST_INLINED:
                self._inlined[tensor] = replace(statement, value=value)

    def _support(self, value: Expr) -> list[Expr]:
        """Conditions outside which a guard makes the value 0."""
        match value:
            case Read(tensor) if found := _at(self._supports.get(tensor), value):
                return conditions_of(found, FALSE)[0]
            case Apply("select", (condition, inner, Const(0))):
                return [*conjuncts(condition), *self._support(inner)]
            case Apply("cast" | "promote" | "neg" | "div", (inner, *_)):
                return self._support(inner)
            case Apply("mul", (left, right)):
                return self._support(left) or self._support(right)
            case Apply("add" | "sub", (left, right)):
                own = set(self._support(left))
                return [each for each in self._support(right) if each in own] if own else []
        return []

    def with_support(self, statement: Statement) -> Statement:
        """A sum of scores that are 0 outside their ranges, as a gradient's are, gets the ranges."""
        is_sum = statement.combine is Combine.SUM and not statement.is_scatter
        if not is_sum or not any(read.tensor in self._supports for read in statement.reads):
            return statement
        if has_memberships(statement.value) or not (found := self._support(statement.value)):
            return statement
        return GuardedTerm(tuple(found), statement.value).into(statement)

    def _inline(self, value: Expr) -> Expr:
        return rewrite_each(Read, value, lambda read: _at(self._inlined.get(read.tensor), read))

    def add_masked(self, statement: Statement, guarded: GuardedTerm) -> bool:
        """Adds the statement with masks for its ranges, if it makes or folds scores."""
        kept = set(statement.axes)
        if any(read.checked for read in find(Read, guarded.term)):
            return False
        if all(each.free <= kept for each in guarded.conditions):
            return self._add_product(statement, guarded)
        ranges = [each for each in guarded.ranges if not each.test.free <= kept]
        if len(ranges) != 1 or not self._reads_scores(guarded.term, along := ranges[0]):
            return False
        masks = [part for each in guarded.conditions for part in conjuncts(as_comparisons(each))]
        has_keys = apply("lt", along.start, along.stop)
        known = [*masks, has_keys]
        term = assume(self._inline(as_comparisons(guarded.term)), [*known, *map(unchecked, known)])
        if any(read.checked for read in find(Read, term)):
            return False
        rows = [each for each in masks if each.free <= kept]
        if row := self._moving_row(term, along):
            gate = [each for each in masks if each.free <= along.owners]
            replaced = {*gate, *conjuncts(as_comparisons(along.test))}
            own, has_keys = self._blocks.masks(along, row, gate, is_transposed=row not in kept)
            masks = [each for each in masks if each not in replaced or each.is_index] + own
            rows = [each for each in rows if each not in gate]
        rows += [has_keys] * (has_keys.free <= kept)
        if statement.combine is not Combine.SUM:
            masked = GuardedTerm(tuple(masks), term).into(statement)
            if statement.combine is Combine.MAX and statement.tensor not in self._changed:
                self._tops[statement.tensor] = masked
            self._add_dense(masked)
        else:
            self._add_sum(statement, _Masked(masks, rows, term), guarded.conditions)
        return True

    def _moving_row(self, term: Expr, along: AxisRange) -> Axis | None:
        """The axis of a product's rows, if each of those has ends of its own from data."""
        products = (read for read in find(Read, term) if read.tensor in self._products)
        tiled = {read.indices[dim] for read in products for dim in self._products[read.tensor]}
        moving = [axis for axis in along.owners if axis in tiled]
        fits = not along.is_static and hint(along.axis.extent) < LONGEST_RANGE
        return moving[0] if len(moving) == 1 and fits else None

    def _reads_scores(self, term: Expr, along: AxisRange) -> bool:
        reads = (read for read in find(Read, term) if read.tensor in self._scores)
        spans = ({a for i in read.indices if i.is_index for a in i.free} for read in reads)
        return any(along.axis in span and along.owners & span for span in spans)

    def _add_product(self, statement: Statement, guarded: GuardedTerm) -> bool:
        """A mask on a product's result is applied afterwards, which leaves it the matrix unit."""
        combine, depth = statement.combine, set(statement.reduced)
        masks, term = guarded.conditions, guarded.term
        spans = [read.free - depth for read in find(Read, term) if read.free & depth]
        is_wide = any(
            min(points(a - b), points(b - a)) >= _LEAST_SIDE for a in spans for b in spans
        )
        if not (masks and is_wide and combine is Combine.SUM):
            return False
        # A gradient's product is weighted by other scores, which are to meet it in a chain.
        parts = factors(as_comparisons(term))
        is_weighted = any(
            read.tensor in self._scores and not read.free & depth for read in statement.reads
        )
        outside = [part for part in parts if is_weighted and not part.value.free & depth]
        inside = multiply([p for p in parts if p not in outside], term.dtype) if outside else term
        raw = self._define(statement, "unmasked", as_comparisons(inside))
        value = multiply([Factor(raw), *outside], raw.dtype)
        self._add_result(statement, guarded_by(masks, value, const(0, raw.dtype)))
        return True

    def _add_sum(self, statement: Statement, masked: _Masked, conditions: Sequence[Expr]) -> None:
        zero, depth = const(0, statement.tensor.dtype), set(statement.reduced)
        spanned = frozenset().union(*(each.free for each in masked.masks))
        parts = factors(masked.term)
        values = [p for p in parts if p.value.free & depth and not spanned <= p.value.free]
        weights = [part for part in parts if part not in values]
        is_simple = len(values) <= 1 and not any(each.divides for each in values)
        if not weights or not is_simple:
            self._add_dense(GuardedTerm(tuple(masked.masks), masked.term).into(statement))
            return
        online = [self._with_masked_score(part, masked.masks) for part in weights]
        is_online = (
            sum(part.value.free & depth != set() for part in weights) == 1 and online != weights
        )
        if not is_online:
            online = [Factor(guarded_by(masked.masks, multiply(weights, zero.dtype), zero))]
        spills: list[Expr] = []
        if values and zero.dtype.is_float:
            operand = values[0].value
            sign = _sign(multiply(weights, zero.dtype), depth, zero.dtype)
            odd = self._non_finite(statement, operand, conditions, has_sign=sign is not None)
            signed = apply("mul", odd, sign) if sign is not None else odd
            spills = [select(apply("eq", odd, const(0, odd.dtype)), odd, signed)]
            values = [
                Factor(self._stored(statement, "finite", select(is_finite(operand), operand, zero)))
            ]
        raw = self._define(statement, "unmasked", multiply([*online, *values], zero.dtype))
        total = combined(Combine.SUM, [raw, *spills])
        self._add_result(statement, guarded_by(masked.rows, total, zero))

    def _with_masked_score(self, part: Factor, masks: list[Expr]) -> Factor:
        """An exponential less its row's maximum, over the masked scores that this was taken of."""
        factor = part.value
        if part.divides or not (isinstance(factor, Apply) and factor.name in ("exp", "exp2")):
            return part
        match gap := scaled(factor.args[0])[1]:
            case Apply("sub", (score, Read(tensor) as top)) if tensor in self._tops:
                source, neutral = self._tops[tensor], identity(Combine.MAX, score.dtype)
                wanted = unchecked(guarded_by(masks, score, neutral))
                own = unchecked(_at(source, top) or top)
                for axis in wanted.free - top.free if len(source.reduced) == 1 else ():
                    if substitute(own, {source.reduced[0]: axis}) is wanted:
                        return Factor(substitute(factor, {gap: apply("sub", wanted, top)}))
        return part

    def _non_finite(
        self, statement: Statement, operand: Expr, conditions: Sequence[Expr], has_sign: bool
    ) -> Expr:
        """The sum of the operand's infinities and NaNs. It is NaN unless the weights share a sign.

        On the matrix unit a masked weight of 0 would carry them to the rows of other ranges. So the
        product takes them as 0, and a ragged sum adds them, which has no terms if there are none.
        """
        zero, is_odd = const(0, operand.dtype), apply("not", is_finite(operand))
        every = (*statement.axes, *statement.reduced)
        flag = Statement(
            self._tensor(statement, "has non-finite", is_odd, ()),
            (),
            is_odd,
            Combine.MAX,
            tuple(axis for axis in every if axis in operand.free),
        )
        self._add(flag)
        term = select(is_odd, operand if has_sign else apply("mul", operand, zero), zero)
        is_any, axes = Read(flag.tensor, ()), statement.axes
        tests = [_emptied_unless(is_any, unchecked(each)) for each in conditions]
        value = guarded_by(tests, term, zero)
        sums = self._tensor(statement, "non-finite", value, axes)
        self._add(Statement(sums, axes, value, Combine.SUM, statement.reduced, guard=is_any))
        # A read outside the tensor loads nothing, and gives 0.
        return Read(sums, (select(is_any, axes[0], -1), *axes[1:]))

    def _tensor(self, statement: Statement, role: str, value: Expr, axes: Sequence[Axis]) -> Tensor:
        name = fresh_name(f"{statement.tensor.name} {role}", self._names)
        return Tensor.dense(name, value.dtype, tuple(axis.extent for axis in axes))

    def _stored(self, statement: Statement, role: str, value: Expr) -> Read:
        order = (i for read in find(Read, value) for index in read.indices for i in walk(index))
        axes = tuple(dict.fromkeys(i for i in (*order, *value.free) if isinstance(i, Axis)))
        tensor = self._tensor(statement, role, value, axes)
        self._add(Statement(tensor, axes, value, is_stored=True))
        return Read(tensor, axes)

    def _define(self, statement: Statement, role: str, value: Expr) -> Read:
        tensor = self._tensor(statement, role, value, statement.axes)
        self._add_dense(
            Statement(tensor, statement.axes, value, statement.combine, statement.reduced)
        )
        return Read(tensor, statement.axes)

    def _add_result(self, statement: Statement, value: Expr) -> None:
        self._add(replace(statement, value=value, combine=None, reduced=()))


@dataclass(frozen=True)
class _Masked:
    masks: list[Expr]
    rows: list[Expr]
    """Over the result's axes: outside these it has no terms."""
    term: Expr


def _sign(weight: Expr, depth: set[Axis], dtype: DType) -> Expr | None:
    """A value with the sign that the weight has all along the depth, if its form shows one."""
    if weight.free.isdisjoint(depth):
        return promote(weight, dtype)
    match weight:
        case Apply("exp" | "exp2", _):
            return const(1, dtype)
        case Apply("cast" | "promote", (inner,)) if weight.dtype.is_float:
            return _sign(inner, depth, dtype)
        case Apply("neg" | "mul" | "div" as name, args):
            signs = [own for each in args if (own := _sign(each, depth, dtype)) is not None]
            return apply(name, *signs) if len(signs) == len(args) else None
    return None


def _emptied_unless(flag: Expr, condition: Expr) -> Expr:
    if (along := AxisRange.of(condition)) is None:
        return condition
    return member(along.axis, along.start, select(flag, along.stop, 0), OWNER)


def _at(statement: Statement | None, read: Read) -> Expr | None:
    """The statement's value at the read's indices."""
    if statement is None:
        return None
    return substitute(statement.value, dict(zip(statement.axes, read.indices, strict=True)))
