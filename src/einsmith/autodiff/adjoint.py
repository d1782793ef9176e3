"""Reverse-mode differentiation, from statements to statements."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.autodiff.forward import hoisted
from einsmith.autodiff.rules import (
    Contribution,
    Path,
    as_type,
    formula,
    has_finite_derivatives,
    read_gradients,
    total,
    under,
    varying,
    widened,
)
from einsmith.autodiff.score_sums import Sides, score_sides, summed_in_tiles
from einsmith.autodiff.shifts import cancels, is_extreme
from einsmith.autodiff.softmax import Normaliser, Softmaxes
from einsmith.autodiff.transpose import Gather, as_gather, as_search
from einsmith.ir.build import FALSE, TRUE, apply, cast, const, identity, in_range
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor
from einsmith.ir.factors import is_product
from einsmith.ir.program import Statement, axes_over
from einsmith.ir.ragged import GuardedTerm, conditions_of, guarded_by, has_memberships, is_ragged
from einsmith.ir.recurrences import Recurrence, ordered, recurrences, recurrent_names, sections
from einsmith.ir.walk import hint
from einsmith.language.source import fresh_name


def differentiate(
    prepared: Softmaxes,
    seeds: Mapping[Tensor, Tensor],
    wanted: Collection[Tensor],
    names: set[str],
) -> tuple[list[Statement], dict[str, Tensor]]:
    """Forward and backward statements, and the gradient of each `wanted` tensor that has one.

    `seeds` gives results their gradients. The statements are as `forward.versioned` leaves them.
    """
    forward, inverses = prepared.statements, prepared.inverses
    active, results = {tensor.name for tensor in wanted}, [tensor.name for tensor in seeds]
    statements: list[Statement] = []
    cycles = {each.statements[0].tensor: each for each in recurrences(forward)}
    for at, whole in enumerate(forward):
        if whole.tensor in cycles:
            _activate(cycles[whole.tensor], active)
        if whole.tensor.name in inverses or (is_extreme(whole) and cancels(forward, at, results)):
            statements.append(whole)
            continue
        for statement in hoisted(whole, active, names):
            statements.append(statement)
            if _varies(statement, active):
                active.add(statement.tensor.name)
    statements = ordered(statements)
    recurrent = recurrent_names(statements)
    sides = score_sides([each for each in statements if each.tensor.name not in recurrent])
    backward = _Backward(names, active, _fragile(statements, active), prepared.normalisers, sides)
    for tensor, seed in seeds.items():
        axes = axes_over(tensor)
        backward.add(Contribution(Read(tensor, axes), axes, (), widened(Read(seed, axes))))
    defined = {each.tensor.name: each.value for each in statements if not each.is_scatter}
    for section in reversed(sections(statements)):
        if isinstance(section, Recurrence):
            backward.through_time(section)
        elif section.tensor.name in active:
            backward.through(section, defined[section.tensor.name])
    gradients = {
        tensor.name: gradient
        for tensor in wanted
        if (gradient := backward.collect(tensor, _named_axes(tensor, forward), is_result=True))
    }
    return ordered(statements + backward.statements), gradients


def _varies(statement: Statement, active: Collection[str]) -> bool:
    return statement.tensor.dtype.is_float and statement.value in varying(statement.value, active)


def _activate(cycle: Recurrence, active: set[str]) -> None:
    """Adds the members that depend on an active tensor, by any way round the cycle."""
    while fresh := {s.tensor.name for s in cycle.statements if _varies(s, active)} - active:
        active |= fresh


def _fragile(statements: Sequence[Statement], active: Collection[str]) -> set[str]:
    """The tensors through which a gradient of zero could become NaN, as it does in `0 / 0`.

    A matrix product is left out, since a guard around its terms would cost it the matrix unit.
    """
    found: set[str] = set()
    for each in statements:
        inherits = any(read.tensor.name in found for read in each.reads)
        may_be_infinite = each.combine is Combine.PRODUCT or not has_finite_derivatives(
            each.value, active
        )
        if (inherits or may_be_infinite) and not is_product(each):
            found.add(each.tensor.name)
    return found


def _named_axes(tensor: Tensor, statements: Sequence[Statement]) -> tuple[Axis, ...]:
    """Axes over a tensor, under the names that the program first reads it by."""
    reads = (read for each in statements for read in each.reads if read.tensor == tensor)
    first, names = next(reads, None), set[str]()
    indices = first.indices if first else axes_over(tensor)
    return tuple(
        Axis(fresh_name(index.name if isinstance(index, Axis) else plain.name, names), plain.extent)
        for index, plain in zip(indices, axes_over(tensor), strict=True)
    )


@dataclass
class _Backward:
    names: set[str]
    active: Collection[str]
    fragile: Collection[str]
    normalisers: Mapping[str, Sequence[Normaliser]]
    sides: Mapping[str, Sides]
    statements: list[Statement] = field(default_factory=list)
    contributions: dict[str, list[Contribution]] = field(default_factory=dict)

    def add(self, contribution: Contribution) -> None:
        sizes = (*contribution.read.tensor.shape, *(axis.extent for axis in contribution.axes))
        contributions = self.contributions.setdefault(contribution.read.tensor.name, [])
        if all(map(hint, sizes)) and FALSE not in contribution.path:
            contributions.append(contribution)

    def define(
        self,
        name: str,
        axes: tuple[Axis, ...],
        value: Expr,
        reduced: tuple[Axis, ...] = (),
        combine: Combine = Combine.SUM,
    ) -> Read:
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor.dense(fresh_name(name, self.names), value.dtype, shape)
        statement = Statement(tensor, axes, value, combine if reduced else None, reduced)
        self.statements.append(statement)
        return Read(tensor, axes)

    def through(self, statement: Statement, old: Expr) -> None:
        """Passes the gradient of a statement's tensor on to what it reads.

        `old` is the value that the tensor was defined with, which a scatter then updates.
        """
        tensor = statement.tensor
        places = axes_over(tensor) if statement.is_scatter else statement.axes
        used = self._used(tensor, places) if tensor.name in self.fragile else None
        gradient = self.collect(tensor, places)
        if gradient is None:
            return
        if statement.is_scatter:
            path, term = self._into_scatter(statement, old, gradient)
        else:
            path, term = self._into_fold(statement, Read(gradient, places))
        if used:
            path = (Read(used, places if statement.indices is None else statement.indices), *path)
        path = (*conditions_of(statement.guard, FALSE)[0], *path)
        self._into_reads(statement, path, term)
        for normaliser in self.normalisers.get(tensor.name, ()):
            self._into_normaliser(statement, normaliser, path, Read(gradient, places))

    def _into_reads(self, statement: Statement, path: Path, term: Expr) -> None:
        tensor, axes = statement.tensor, (*statement.axes, *statement.reduced)
        for read, conditions, contribution in read_gradients(
            statement.value, term, path, self.active
        ):
            found = Contribution(read, axes, conditions, contribution)
            if tensor.name in self.sides and read.tensor.name not in self.sides:
                found = summed_in_tiles(found, self.sides[tensor.name], self.define)
            self.add(found)

    def through_time(self, cycle: Recurrence) -> None:
        """The members' gradients form a recurrence that runs the other way.

        Each is named first, passed on, and then defined as the sum of all that it has received.
        """
        members = [each for each in cycle.statements if each.tensor.name in self.active]
        if not any(self.contributions.get(each.tensor.name) for each in members):
            return
        gradients = []
        for statement in members:
            tensor, places = statement.tensor, statement.axes
            # No scatter may stand inside a cycle, so those from later statements are summed first.
            is_scattered = _gathered(self.contributions.get(tensor.name, ()), places)[1]
            if is_scattered and (outside := self.collect(tensor, places)):
                self.add(Contribution(Read(tensor, places), places, (), Read(outside, places)))
            name, dtype = (
                fresh_name(f"d_{tensor.name}", self.names),
                widened(Read(tensor, places)).dtype,
            )
            gradients.append(Tensor.dense(name, dtype, tensor.shape))
        for statement, gradient in zip(members, gradients, strict=True):
            self._into_reads(statement, *self._into_fold(statement, Read(gradient, statement.axes)))
        for statement, gradient in zip(members, gradients, strict=True):
            tensor, places = statement.tensor, statement.axes
            received = self.contributions.pop(tensor.name, [])
            gathers, scatters = _gathered(received, places)
            gathers += [as_search(each, places, cycle.dim_of[tensor.name]) for each in scatters]
            values = [under(gather.path, gather.term) for gather in gathers]
            value = total(
                self._summed(gradient.name, places, gathers, values) or [const(0, gradient.dtype)]
            )
            self.statements.append(Statement(gradient, places, as_type(value, gradient.dtype)))

    def _summed(
        self, name: str, places: tuple[Axis, ...], gathers: list[Gather], values: list[Expr]
    ) -> list[Expr]:
        """Each gather's value at `places`, through a statement of its own if it has a sum."""
        return [
            self.define(f"{name}_sum", places, value, gather.reduced) if gather.reduced else value
            for gather, value in zip(gathers, values, strict=True)
        ]

    def _into_normaliser(
        self, statement: Statement, normaliser: Normaliser, path: Path, gradient: Read
    ) -> None:
        total, row = normaliser.total, normaliser.row
        if total.name in self.active:
            term = formula("g * y", g=gradient, y=Read(statement.tensor, statement.axes))
            others = tuple(axis for axis in statement.axes if axis not in row)
            drift = self.define(f"{total.name}_drift", row, under(path, term), others)
            term = formula("-d * u", d=drift, u=Read(normaliser.inverse, row))
            self.add(Contribution(Read(total, row), row, (), term))

    def _used(self, tensor: Tensor, places: tuple[Axis, ...]) -> Tensor | None:
        """Which elements are read under conditions that hold. None if all of them are."""
        flags = [
            replace(contribution, term=TRUE)
            for contribution in self.contributions.get(tensor.name, ())
        ]
        gathers, scatters = _gathered(flags, places)
        tests = [under(gather.path, gather.term) for gather in gathers]
        if not flags or TRUE in tests:
            return None
        name = f"{tensor.name}_used"
        anywhere: Expr = FALSE
        for gather, test in zip(gathers, tests, strict=True):
            if reduced := tuple(axis for axis in gather.reduced if axis in test.free):
                kept = tuple(axis for axis in places if axis in test.free)
                test = self.define(name, kept, test, reduced, Combine.MAX)
            anywhere = apply("or", anywhere, test)
        updates = [self._update(name, contribution, Combine.MAX) for contribution in scatters]
        used = self.define(name, places, anywhere).tensor
        self.statements += [replace(update, tensor=used) for update in updates]
        return used

    def _into_fold(self, statement: Statement, gradient: Expr) -> tuple[Path, Expr]:
        """The gradient of one term of a reduction."""
        combine, axes, reduced = statement.combine, statement.axes, statement.reduced
        name, value = statement.tensor.name, statement.value
        if combine in (None, Combine.SUM):
            return (), gradient
        assert combine is not None
        members = GuardedTerm.of(statement) if is_ragged(statement) else GuardedTerm((), value)
        value = cast(members.term, value.dtype.computed)

        def fold(role: str, term: Expr, how: Combine = Combine.SUM) -> Read:
            term = guarded_by(members.conditions, term, identity(how, term.dtype))
            return self.define(f"{name}_{role}", axes, term, reduced, how)

        if combine is Combine.PRODUCT:
            factor = formula("1 if x == 0 else x", x=value)
            rest = fold("nonzero", factor, combine)
            zeros = fold("zeros", formula("(x == 0) * 1", x=value))
            path = (*members.conditions, formula("zeros == (x == 0)", zeros=zeros, x=value))
            return path, formula("g * (rest / x)", g=gradient, rest=rest, x=factor)
        # Ties share the gradient evenly.
        best = fold("best", value, combine)
        is_best = formula("not x < y" if combine is Combine.MAX else "not x > y", x=value, y=best)
        ties = fold("ties", cast(is_best, value.dtype))
        each = self.define(f"d_{name}_each", axes, formula("g / n", g=gradient, n=ties))
        return (*members.conditions, is_best), each

    def _into_scatter(self, statement: Statement, old: Expr, gradient: Tensor) -> tuple[Path, Expr]:
        """The gradient of one update. That of the `old` values goes to the copy before it."""
        tensor, indices, combine = statement.tensor, statement.indices or (), statement.combine
        places = axes_over(tensor)
        whole, after = Read(gradient, places), Read(tensor, places)
        path: Path = ()
        kept: Expr = whole
        if combine is None:
            kept = survivors = self.define(f"d_{tensor.name}_kept", places, whole)
            zero = const(0, whole.dtype)
            self.statements.append(replace(statement, tensor=survivors.tensor, value=zero))
        elif combine is not Combine.SUM:
            dtype = tensor.dtype
            stays = formula("a == b", a=cast(old, dtype), b=cast(after, dtype))
            update, result = cast(statement.value, dtype), cast(Read(tensor, indices), dtype)
            path = (formula("a == b", a=update, b=result),)
            ties = self.define(f"{tensor.name}_ties", places, cast(stays, dtype.computed))
            count = cast(path[0], dtype.computed)
            counting = replace(statement, tensor=ties.tensor, value=count, combine=Combine.SUM)
            self.statements.append(counting)
            each = self.define(f"d_{tensor.name}_each", places, formula("g / n", g=whole, n=ties))
            gradient, kept = each.tensor, under((stays,), each)
        self.add(Contribution(after, places, (), kept))
        return path, Read(gradient, indices)

    def collect(
        self, tensor: Tensor, places: tuple[Axis, ...], is_result: bool = False
    ) -> Tensor | None:
        """Sums a gradient's contributions: as gathers where it can, else as scatters."""
        contributions = self.contributions.pop(tensor.name, None)
        if contributions is None:
            return None
        name = f"d_{tensor.name}"
        dtype = tensor.dtype if is_result else widened(Read(tensor, places)).dtype
        gathers, scatters = _gathered(contributions, places)
        values = [under(gather.path, gather.term) for gather in gathers]
        if len(gathers) == 1 and not scatters and values[0].dtype is dtype:
            match values[0], gathers[0].reduced:
                case Read(same, indices), () if indices == places and not is_result:
                    return same
                case value, reduced:
                    return self.define(name, places, value, reduced).tensor
        terms = self._summed(name, places, gathers, values)
        value = total(terms) if terms else const(0, dtype)
        if not scatters:
            return self.define(name, places, as_type(value, dtype)).tensor
        updates = [self._update(name, contribution) for contribution in scatters]
        summed = self.define(name, places, as_type(value, dtype.computed))
        for update in updates:
            value = as_type(update.value, summed.dtype)
            self.statements.append(replace(update, tensor=summed.tensor, value=value))
        if summed.dtype is dtype:
            return summed.tensor
        return self.define(name, places, cast(summed, dtype)).tensor

    def _update(
        self, name: str, contribution: Contribution, combine: Combine = Combine.SUM
    ) -> Statement:
        """A scatter that adds a contribution, first summed over the axes that its indices lack."""
        read = contribution.read
        # Where the path does not hold, zero is added to an element that surely exists.
        indices = tuple(
            index
            if in_range(index, size) is TRUE and index.is_index
            else under(contribution.path, index)
            for index, size in zip(read.indices, read.tensor.shape, strict=True)
        )
        used = frozenset().union(*(index.free for index in indices))
        if has_memberships(*contribution.path):  # a row for each range and member is too large
            used = frozenset(contribution.axes)
        axes = tuple(axis for axis in contribution.axes if axis in used)
        reduced = tuple(axis for axis in contribution.axes if axis not in used)
        value = under(contribution.path, contribution.term)
        if reduced:
            value = self.define(f"{name}_rows", axes, value, reduced, combine)
        return Statement(read.tensor, axes, value, combine, indices=indices)


def _gathered(
    contributions: Sequence[Contribution], places: tuple[Axis, ...]
) -> tuple[list[Gather], list[Contribution]]:
    """The contributions that can be gathers, as such, and the others."""
    found = [
        as_gather(each.read, each.axes, each.path, each.term, places) for each in contributions
    ]
    rest = [
        contribution
        for contribution, gather in zip(contributions, found, strict=True)
        if gather is None
    ]
    return [*filter(None, found)], rest
