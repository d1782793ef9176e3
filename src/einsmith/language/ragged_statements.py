"""The typed statements for one whose ranges vary: its run-time checks, and its guarded fold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from einsmith.ir.build import FALSE, TRUE, apply, const, identity, select
from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.ragged import MEMBER, SOLE_MEMBER, AxisRange, GuardedTerm, guarded_by, ranges_in
from einsmith.ir.walk import substitute
from einsmith.language.expressions import NamedAxis
from einsmith.language.ragged_axes import RaggedAxis, must_be_disjoint, tests_of
from einsmith.language.ragged_ranks import ranked_members
from einsmith.language.range_clauses import owners_of
from einsmith.language.ranks import without_rank
from einsmith.language.scope import Scope
from einsmith.language.source import fresh_name

_Loops = Mapping[str, NamedAxis]


@dataclass
class RaggedBinder:
    names: set[str]
    """Those that a new tensor may not have."""
    _checked: set[tuple[Expr, tuple[Axis, ...]]] = field(default_factory=set)

    def checks(self, scope: Scope, loops: _Loops) -> Iterator[Statement]:
        """Those that no earlier statement has made on the same values."""
        for name in scope.ranges:
            loop = loops[name]
            if isinstance(loop, RaggedAxis):
                owners = owners_of(name, scope.ranges, scope.axes)
                yield from self._check(scope, loops, owners, loop.strays, loop.complaint)
                if must_be_disjoint(scope, name):
                    yield from self._check_overlap(scope, loops, name, loop)
        if scope.assignment.is_scatter:
            self._checked.clear()

    def _check(
        self, scope: Scope, loops: _Loops, names: set[str], failed: Expr, message: str
    ) -> Iterator[Statement]:
        dense, ragged = (
            tuple(loops[n].axis for n in loops if n in names and (n in scope.ranges) == side)
            for side in (False, True)
        )
        value = guarded_by(tests_of(loops, scope, names), failed, FALSE)
        if failed is not FALSE and self._is_new(value, (*dense, *ragged)):
            yield replace(self._fold("range_check", dense, value, ragged), fault=message)

    def _is_new(self, value: Expr, axes: tuple[Axis, ...]) -> bool:
        plain = {axis: Axis(f"${at}", axis.extent) for at, axis in enumerate(axes)}
        key, count = (substitute(value, plain), tuple(plain.values())), len(self._checked)
        self._checked.add(key)
        return len(self._checked) > count

    def _check_overlap(
        self, scope: Scope, loops: _Loops, name: str, loop: RaggedAxis
    ) -> Iterator[Statement]:
        owners, own = owners_of(name, scope.ranges, scope.axes), AxisRange.of(loop.tests[0])
        if own and own.cuts_in_order and len(owners) == 1 and owners.isdisjoint(scope.ranges):
            message = f"an offset is out of range: those of the output axis `{name}` must not fall"
            yield from self._check(scope, loops, owners, apply("lt", own.stop, own.start), message)
            return
        names = {name, *owners}
        kept, folded = _sides(scope, loops, names)
        tests = tests_of(loops, scope, names)
        tests = [r.as_kind(MEMBER) if (r := AxisRange.of(each)) else each for each in tests]
        ones = guarded_by(tests, const(1, INT32), const(0, INT32))
        if self._is_new(ones, (*kept, *folded)):
            yield (covers := self._fold("range_count", kept, ones, folded, Combine.SUM))
            failed = apply("lt", const(1, INT32), Read(covers.tensor, kept))
            message = f"an end is out of range: two ranges of the output axis `{name}` overlap"
            yield replace(self._fold("range_check", kept, failed, ()), fault=message)

    def _fold(
        self,
        name: str,
        axes: tuple[Axis, ...],
        value: Expr,
        reduced: tuple[Axis, ...],
        combine: Combine = Combine.MAX,
    ) -> Statement:
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor.dense(fresh_name(name, self.names), value.dtype, shape)
        return Statement(tensor, axes, value, combine if reduced else None, reduced)

    def scatter(self, scope: Scope, loops: _Loops, statement: Statement) -> Statement:
        tests = tests_of(loops, scope, set(loops))
        return replace(statement, guard=guarded_by(tests, statement.guard, FALSE))

    def definition(
        self, scope: Scope, loops: _Loops, statement: Statement, written: Expr
    ) -> list[Statement]:
        """The last gives the tensor. It is 0 outside the ranges, and where `written` fails."""
        tensor, axes, reduced = statement.tensor, statement.axes, statement.reduced
        combine, zero = statement.combine, const(0, tensor.dtype)
        tests = (written, *_sharing_promises(tests_of(loops, scope, set(loops))))
        if not reduced:
            return [replace(statement, value=guarded_by(tests, statement.value, zero))]
        if combine is None or combine is Combine.SUM:  # under `=`, an element has one term at most
            combine = Combine.MAX if tensor.dtype is BOOL else Combine.SUM
            return [GuardedTerm(tests, statement.value).into(replace(statement, combine=combine))]
        cut = {name for name in scope.kept if name in scope.ranges}
        cut |= scope.cutting
        covering, (kept, folded) = tests_of(loops, scope, cut), _sides(scope, loops, cut)
        if not combine.gives_index and statement.rank is None and not covering and written is TRUE:
            return [GuardedTerm(tests, statement.value).into(statement)]
        found: list[Statement] = []

        def define(
            role: str, own: tuple[Axis, ...], value: Expr, over: tuple[Axis, ...], how: Combine
        ) -> Read:
            found.append(self._fold(f"{tensor.name}_{role}", own, value, over, how))
            return Read(found[-1].tensor, own)

        def fold(role: str, value: Expr, how: Combine) -> Read:
            terms = guarded_by(tests, value, identity(how, value.dtype))
            return define(role, axes, terms, reduced, how)

        if statement.rank is not None:
            tests = (without_rank(written, axes[statement.rank]), *tests[1:])
            own, value = ranked_members(statement, tests, loops[scope.choices[0]].value, self.names)
            found += own
        elif combine.gives_index:
            term, is_max = statement.value, combine is Combine.ARGMAX
            best = fold("best", term, Combine.MAX if is_max else Combine.MIN)
            wins = apply("not", apply("lt", *((term, best) if is_max else (best, term))))
            if term.dtype.is_float:
                wins = select(apply("ne", best, best), apply("ne", term, term), wins)
            none = identity(Combine.MIN, INT64)
            first = fold("first", select(wins, loops[scope.choices[0]].value, none), Combine.MIN)
            value = select(apply("eq", first, none), as_expr(-1), first)
        else:
            value = fold("whole", statement.value, combine)
        if folded:
            anywhere = guarded_by(covering, TRUE, FALSE)
            covering = [define("covered", kept, anywhere, folded, Combine.MAX)]
        return [*found, Statement(tensor, axes, guarded_by([written, *covering], value, zero))]


def _sharing_promises(tests: list[Expr]) -> list[Expr]:
    """Ranges with the ends of some that are disjoint are disjoint too, as a packed key's are."""
    disjoint = {(each.start, each.stop) for each in ranges_in(tests) if each.is_sole}
    alike = (each for each in ranges_in(tests) if (each.start, each.stop) in disjoint)
    promised: dict[Expr, Expr] = {each.test: each.as_kind(SOLE_MEMBER) for each in alike}
    return [promised.get(test, test) for test in tests]


def _sides(
    scope: Scope, loops: _Loops, names: set[str]
) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Of these axes, the kept ones and the folded ones."""
    own = [name for name in loops if name in names]
    kept = tuple(loops[name].axis for name in own if name in scope.kept)
    return kept, tuple(loops[name].axis for name in own if name not in scope.kept)
