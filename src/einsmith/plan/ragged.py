"""Ragged loops in the planner: gives each statement with membership tests a form that runs fast.

| the statement | becomes |
| --- | --- |
| Its ranges start from the result's axes | A ragged loop, which keeps its tests |
| A range on the result's axis, whose owner is folded | A table of owners, to gather or loop by |
| A product over such ranges, or along a range | The forms that `_grouped_mm` takes |
| It folds a product's scores, as attention does | Masks, by which a chain skips tiles |
| Its ranges read no data, and are wide | Masks |
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, identity
from einsmith.ir.dtypes import INT32
from einsmith.ir.expr import Combine, Expr, Read, Size, Tensor
from einsmith.ir.program import Statement
from einsmith.ir.ragged import (
    AxisRange,
    GuardedTerm,
    as_comparisons,
    has_memberships,
    is_ragged,
    nested,
)
from einsmith.ir.walk import substitute
from einsmith.language.source import fresh_name
from einsmith.plan.ragged_products import along_ranges, over_ranges
from einsmith.plan.ragged_scores import RaggedScores
from einsmith.plan.range_owners import OwnerTables


def plan_ranges(
    statements: list[Statement], visible: Collection[str], device: Device
) -> list[Statement]:
    """Afterwards, every membership test is a loop of its statement. Some may be left dead."""
    if not any(has_memberships(*each.expressions) for each in statements):
        return statements
    rewriter = _RangeRewriter(statements, visible, device)
    for statement in statements:
        rewriter.add(statement)
        if statement.is_scatter:
            rewriter.tables.forget()
    return rewriter.statements


class _RangeRewriter:
    def __init__(
        self, statements: list[Statement], visible: Collection[str], device: Device
    ) -> None:
        self.device = device
        self.statements: list[Statement] = []
        self.names = {*visible, *(each.tensor.name for each in statements)}
        self.tables = OwnerTables(self.names, self.add)
        self.scores = RaggedScores(statements, self.names, self.add, self._add_masked)

    def add(self, statement: Statement) -> None:
        statement = self.scores.with_support(statement)
        if not is_ragged(statement):
            self._add_masked(statement)
        elif statement.is_scatter:
            self._add_scatter(statement)
        else:
            self._add_fold(statement)

    def _add_masked(self, statement: Statement) -> None:
        self.scores.note(statement)
        if has_memberships(*statement.expressions):
            value, guard, *indices = map(as_comparisons, statement.expressions)
            own = None if statement.indices is None else tuple(indices)
            statement = replace(statement, value=value, guard=guard, indices=own)
        self.statements.append(statement)

    def _add_loops(
        self, statement: Statement, guarded: GuardedTerm, loops: list[AxisRange]
    ) -> None:
        tests = {each.test for each in loops}
        holding: dict[Expr, Size] = dict.fromkeys(tests, TRUE)

        def inside(expr: Expr) -> Expr:
            return as_comparisons(substitute(expr, holding))

        conditions = tuple(each if each in tests else inside(each) for each in guarded.conditions)
        indices = statement.indices and tuple(map(inside, statement.indices))
        statement = replace(statement, indices=indices, guard=as_comparisons(statement.guard))
        self.statements.append(GuardedTerm(conditions, inside(guarded.term)).into(statement))

    def _add_scatter(self, statement: Statement) -> None:
        guarded = GuardedTerm.of(statement)
        if loops := nested([each for each in guarded.ranges if each.is_worth_a_loop]):
            self._add_loops(statement, guarded, loops)
        else:
            self._add_masked(statement)

    def _add_fold(self, statement: Statement) -> None:
        guarded, kept = GuardedTerm.of(statement), set(statement.axes)
        cuts = [r for r in guarded.ranges if r.axis in kept and not r.owners <= kept]
        if sole := next((each for each in cuts if each.is_sole), None):
            for each in over_ranges(statement, sole, self.device) or [
                self._gathered(statement, sole)
            ]:
                self.add(each)
            return
        if any(each.is_worth_a_loop for each in cuts) and _is_exact(statement):
            self._add_as_scatter(statement)
            return
        if self.scores.add_masked(statement, guarded):
            return
        guarded, loops = self._with_loops(statement, guarded)
        known = kept | {each.axis for each in loops}
        strays = (r for r in guarded.ranges if r.is_worth_a_loop and r.axis not in known)
        if stray := next((r for r in strays if r.owners - known - _ranged(guarded)), None):
            self._add_in_two(statement, stray.owners - known - _ranged(guarded))
        elif not loops:
            self._add_masked(statement)
        elif product := along_ranges(statement, guarded, loops):
            self._add_masked(product)
        else:
            self._add_loops(statement, guarded, loops)

    def _gathered(self, statement: Statement, cut: AxisRange) -> Statement:
        """Each element has one owner at most, which a table gives."""
        guarded = GuardedTerm.of(statement)
        ranges = cut.with_outer(guarded.ranges)
        covered, owners = self.tables.sole_owners(ranges, statement.axes)
        inner = guarded.within(ranges).with_values(dict(owners.items()))
        statement = GuardedTerm((covered, *inner.conditions), inner.term).into(statement)
        reduced = tuple(axis for axis in statement.reduced if axis not in owners)
        return replace(statement, reduced=reduced, combine=statement.combine if reduced else None)

    def _with_loops(
        self, statement: Statement, guarded: GuardedTerm
    ) -> tuple[GuardedTerm, list[AxisRange]]:
        """An axis that has its value, but whose owners have none, gives those a range too."""
        while True:
            ranges = [each for each in guarded.ranges if each.is_worth_a_loop]
            loops = nested(ranges, statement.axes)
            known = {*statement.axes, *(each.axis for each in loops)}
            open_ = ((r, {a for a in r.owners - known if a.extent not in (0, 1)}) for r in ranges)
            cut, owners = next(
                ((r, own) for r, own in open_ if r.axis in known and own), (None, ())
            )
            if cut is None:
                return guarded, loops
            tests = self.tables.bounds(cut.with_outer(ranges), statement.axes, owners)
            guarded = replace(guarded, conditions=(*tests, *guarded.conditions))

    def _add_as_scatter(self, statement: Statement) -> None:
        assert statement.combine is not None
        tensor, axes = statement.tensor, statement.axes
        self.add(Statement(tensor, axes, identity(statement.combine, tensor.dtype)))
        self.add(replace(statement, axes=(*axes, *statement.reduced), reduced=(), indices=axes))

    def _add_in_two(self, statement: Statement, owners: Collection[Expr]) -> None:
        """Where a range's owner is folded too, each range is folded first."""
        outer = tuple(axis for axis in statement.reduced if axis in owners)
        axes = (*outer, *statement.axes)
        name = fresh_name(f"{statement.tensor.name} ranges", self.names)
        parts = Tensor.dense(name, statement.tensor.dtype, tuple(axis.extent for axis in axes))
        inner = tuple(axis for axis in statement.reduced if axis not in outer)
        self.add(Statement(parts, axes, statement.value, statement.combine, inner))
        self.add(replace(statement, value=Read(parts, axes), reduced=outer))


def _ranged(guarded: GuardedTerm) -> set[Expr]:
    return {each.axis for each in guarded.ranges if each.is_worth_a_loop}


def _is_exact(statement: Statement) -> bool:
    """Whether atomics give its one right result, whatever their order."""
    is_plain = statement.guard is TRUE and statement.combine is not Combine.PRODUCT
    return is_plain and statement.tensor.dtype is INT32
