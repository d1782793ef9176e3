"""The corrected two-pass algorithm for variance (Chan, Golub and LeVeque).

    m = mean(x);  v = mean((x - m)**2)
    ->  m0 = mean(x);  e = mean(x - m0);  m = m0 + e;  v = mean((x - m0)**2) - e**2

Rounding leaves m0 a few units off, which would give a constant row a variance. The error e is
summed in the same pass as the squares.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from einsmith.ir.build import TRUE, apply, cast, const, is_finite, promote, select
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Read, Tensor, as_expr, product
from einsmith.ir.factors import unwidened
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, rewrite, substitute
from einsmith.plan.algebra import Factor, factors, multiply
from einsmith.plan.mapping import exact_type
from einsmith.plan.ranges import digits, growth

_Key = tuple[tuple[Axis, ...], tuple[Axis, ...], Expr]


@dataclass(frozen=True)
class _Mean:
    """`total` at `indices`, times the factors `outside`, is the mean of `term`."""

    total: Statement
    term: Expr
    indices: tuple[Expr, ...]
    outside: tuple[Factor, ...]
    holds: Expr
    """The condition that the factors divide by the count: a run-time test for scalar arguments."""

    @property
    def key(self) -> _Key:
        return self.total.axes, self.total.reduced, unwidened(self.term)


def correct_means(statements: list[Statement]) -> list[Statement]:
    """The rewritten statements. Those that have become dead are left in."""
    program = _Program(statements)
    variances = {s.tensor: found for s in statements if (found := program.variance(s))}
    if not variances:
        return statements
    means = sorted((mean for mean, _ in variances.values()), key=lambda m: m.term.dtype.bits)
    wanted = {mean.key: mean for mean in means}
    made: dict[_Key, _Corrected] = {}
    result: list[Statement] = []

    def is_made(mean: _Mean) -> bool:
        return mean.key in made and mean.holds is wanted[mean.key].holds

    def corrected(node: Expr) -> Expr | None:
        mean = program.mean(node, follows=False)
        if mean is None or not is_made(mean):
            return None
        return promote(Read(made[mean.key].mean, mean.indices), node.dtype)

    for statement in statements:
        key = statement.axes, statement.reduced, unwidened(_split(statement)[0])
        if key in wanted and key not in made and program.is_sum(statement):
            made[key] = _Corrected(wanted[key])
            result += made[key].statements
        variance = variances.get(statement.tensor)
        if variance and is_made(variance[0]):
            result += made[variance[0].key].variance(statement, *variance)
        elif statement.reduced and (
            own := corrected(Read(statement.tensor, statement.own_indices))
        ):
            result.append(replace(statement, value=own, combine=None, reduced=()))
        else:
            result.append(statement)
    return [replace(each, value=rewrite(each.value, corrected)) for each in result]


class _Program:
    """Finds means and variances, however they are cut into statements."""

    def __init__(self, statements: list[Statement]) -> None:
        changed = {statement.tensor for statement in statements if statement.is_scatter}
        self.defined = {
            s.tensor: s
            for s in statements
            if s.guard is TRUE and changed.isdisjoint([s.tensor, *(r.tensor for r in s.reads)])
        }

    def is_sum(self, statement: Statement) -> bool:
        is_inexact = statement.combine is Combine.SUM and statement.tensor.dtype.is_float
        return is_inexact and statement.tensor in self.defined

    def followed(self, value: Expr) -> Iterator[Expr]:
        """`value`, and then what it is a copy of, through pointwise statements."""
        yield (value := unwidened(value))
        source = self.defined.get(value.tensor) if isinstance(value, Read) else None
        if isinstance(value, Read) and source and source.combine is None:
            places = dict(zip(source.axes, value.indices, strict=True))
            yield from self.followed(substitute(source.value, places))

    def mean(self, value: Expr, follows: bool = True) -> _Mean | None:
        value = [*self.followed(value)][-1] if follows else value
        moving, outside = _apart(value)
        read = unwidened(moving[0].value) if len(moving) == 1 and not moving[0].divides else None
        if not isinstance(read, Read) or not (total := self.defined.get(read.tensor)):
            return None
        term, inside = _split(total)
        counts = _counts([*inside, *outside], total) if self.is_sum(total) else None
        return _Mean(total, term, read.indices, tuple(outside), counts) if counts else None

    def variance(self, statement: Statement) -> tuple[_Mean, dict[Axis, Axis]] | None:
        """The mean whose deviations the statement sums the squares of, and its axes there."""
        if not self.is_sum(statement):
            return None
        parts = factors([*self.followed(_split(statement)[0])][-1])
        if len(parts) != 2 or parts[0] != parts[1]:
            return None
        match [*self.followed(parts[0].value)][-1]:
            case Apply("sub", (value, centre)) if mean := self.mean(centre):
                own, forms = mean.total.reduced, set(self.followed(value))
                if [axis.extent for axis in own] != [axis.extent for axis in statement.reduced]:
                    return None
                renaming = dict(zip(own, statement.reduced, strict=True))
                places = dict(zip(mean.total.axes, mean.indices, strict=True)) | renaming
                is_row = all(index.free.isdisjoint(statement.reduced) for index in mean.indices)
                if is_row and not forms.isdisjoint(self.followed(substitute(mean.term, places))):
                    return mean, renaming
        return None


class _Corrected:
    """The statements that give one mean, in the type that it is computed in."""

    def __init__(self, mean: _Mean) -> None:
        total = self.total = mean.total
        self.dtype = dtype = total.tensor.dtype.computed
        self.statements: list[Statement] = []
        self.term = term = promote(unwidened(mean.term), dtype)
        self.count = cast(as_expr(product([axis.extent for axis in total.reduced])), dtype)
        scales = self._widened([*_split(total)[1], *mean.outside])
        self.error: Read | None = None
        if self._is_exact(mean):
            self.uncorrected = self._add(
                "sum", multiply([Factor(term), *scales], dtype), folds=True
            )
        else:
            # Scaled terms cannot overflow. The reciprocal's rounding is corrected with the rest.
            scaled = apply("mul", term, multiply(scales, dtype))
            self.uncorrected = self._add("sum", scaled, folds=True)
            gaps = self._add("gaps", apply("sub", term, self.uncorrected), folds=True)
            error = apply("mul", gaps, multiply([Factor(self.count, divides=True)], dtype))
            is_known = apply("and", mean.holds, is_finite(error))
            self.error = self._add("error", select(is_known, error, const(0, dtype)))
        whole = apply("add", self.uncorrected, self.error) if self.error else self.uncorrected
        count = as_expr(product([axis.extent for axis in total.reduced]))
        # With no terms, a scale that has moved into the sum would not make 0 / 0.
        nothing = multiply([Factor(const(0, dtype)), *self._widened([*mean.outside])], dtype)
        whole = select(apply("lt", 0, count), whole, nothing)
        self.mean = self._add("corrected", whole).tensor

    def _widened(self, parts: list[Factor]) -> list[Factor]:
        return [replace(part, value=promote(part.value, self.dtype)) for part in parts]

    def _is_exact(self, mean: _Mean) -> bool:
        """Whether equal terms, being narrow, sum without rounding, and are then truly divided."""
        stored = unwidened(mean.term)
        scales = [*_split(mean.total)[1], *mean.outside]
        is_plain = isinstance(stored, Read) and len(scales) == 1 and scales[0].divides
        needed = digits(exact_type(stored)) + growth(mean.total.reduced)
        return is_plain and isinstance(scales[0].value, Const) and needed <= digits(self.dtype)

    def _add(self, role: str, value: Expr, folds: bool = False) -> Read:
        total = self.total
        tensor = Tensor.dense(f"{total.tensor.name} {role}", self.dtype, total.tensor.shape)
        made = replace(total, tensor=tensor, value=value)
        self.statements.append(made if folds else replace(made, combine=None, reduced=()))
        return Read(tensor, total.own_indices)

    def variance(
        self, statement: Statement, mean: _Mean, renaming: dict[Axis, Axis]
    ) -> list[Statement]:
        """The squares about the uncorrected mean, less what its error adds to them."""
        places = dict(zip(self.total.axes, mean.indices, strict=True)) | renaming
        dtype, scales = self.dtype, self._widened(_split(statement)[1])

        def squared(gap: Expr) -> Expr:
            gap = substitute(gap, places)
            return apply("mul", gap, gap)

        name, shape = f"{statement.tensor.name} uncorrected", statement.tensor.shape
        squares = multiply(
            [Factor(squared(apply("sub", self.term, self.uncorrected))), *scales], dtype
        )
        uncorrected = replace(statement, tensor=Tensor.dense(name, dtype, shape), value=squares)
        value: Expr = Read(uncorrected.tensor, statement.own_indices)
        if self.error:
            excess = apply(
                "mul", squared(self.error), multiply([Factor(self.count), *scales], dtype)
            )
            is_over = apply("lt", apply("abs", excess), apply("abs", value))
            less = select(is_over, apply("sub", value, excess), const(0, dtype))
            value = select(is_finite(value), less, value)
        value = promote(value, statement.tensor.dtype)
        return [uncorrected, replace(statement, value=value, combine=None, reduced=())]


def _is_number(value: Expr) -> bool:
    return not value.free and not find(Read, value)


def _apart(value: Expr) -> tuple[list[Factor], list[Factor]]:
    """The factors that vary or are read, and those that are scalars."""
    parts = factors(value) if value.dtype.is_float else [Factor(value)]
    numbers = [part for part in parts if _is_number(part.value)]
    return [part for part in parts if part not in numbers], numbers


def _split(statement: Statement) -> tuple[Expr, list[Factor]]:
    """A sum's term, and the numbers that it is then scaled by."""
    term, scales = statement.value, list[Factor]()
    while isinstance(term, Apply) and term.name in ("mul", "div") and term.dtype.is_float:
        (left, right), divides = term.args, term.name == "div"
        if _is_number(right):
            term, scales = left, [Factor(right, divides), *scales]
        elif _is_number(left) and not divides:
            term, scales = right, [Factor(left), *scales]
        else:
            break
    return term, scales


def _counts(scales: list[Factor], total: Statement) -> Expr | None:
    """The condition that the numbers divide by the count of terms; None if they never do."""
    count, dtype = product([axis.extent for axis in total.reduced]), total.tensor.dtype.computed
    values = [part.value.value for part in scales if isinstance(part.value, Const)]
    if len(values) == len(scales) and isinstance(count, int) and all(values):
        gain = math.prod(1 / v if p.divides else v for p, v in zip(scales, values, strict=True))
        return TRUE if math.isclose(gain * count, 1, rel_tol=2**-22) else None
    if not scales:
        return None
    widened = [replace(part, value=promote(part.value, dtype)) for part in scales]
    unit = multiply([Factor(cast(as_expr(count), dtype)), *widened], dtype)
    return apply("lt", apply("abs", apply("sub", unit, const(1, dtype))), const(2**-22, dtype))
