"""Writes reductions in two stages: what each block stores, and how the parts are merged.

y[C] = f(sum(x[R, C] for R))   ->   parts[C] += x[R, C];  y[C] = f(sum(parts[C] for each block))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.ir.build import TRUE, promote
from einsmith.ir.expr import Axis, Expr, Fold, Read, Tensor
from einsmith.ir.walk import find, substitute
from einsmith.plan.group import PART, Group, Write
from einsmith.plan.moments import centred_value, from_moments
from einsmith.plan.states import merged_along


@dataclass(frozen=True)
class Guest:
    """A reduction that another kernel, its host, takes the terms of."""

    group: Group
    places: dict[Axis, Expr]
    """Each of its axes, reduced ones too, in terms of the host's."""


class TwoStageSums:
    """The guests' folds as partial writes of the host, and their results as the finish's writes."""

    def __init__(
        self, guests: Sequence[Guest], kept: tuple[Axis, ...], sweeps: bool, guard: Expr
    ) -> None:
        self._kept, self._sweeps, self._guard = kept, sweeps, guard
        self._name = guests[0].group.writes[0].tensor.name
        self._results = {w.tensor.name for guest in guests for w in guest.group.writes}
        self._writes: dict[tuple[object, Expr], Write] = {}
        self.is_possible = True
        terms = [
            {fold: substitute(fold.body, guest.places) for fold in guest.group.folds}
            for guest in guests
        ]
        late = (term for own in terms for term in own.values() if self._is_late(term))
        self._centred = [x for term in late if (x := centred_value(term, frozenset(kept)))]
        finished: list[Write] = []
        for guest, own in zip(guests, terms, strict=True):
            values: dict[Expr, Expr] = {axis: guest.places[axis] for axis in guest.group.axes}
            parts = {fold: self._part(fold, term) for fold, term in own.items()}
            values.update(merged_along(PART, parts).items())
            finished += self._after(finished, guest.group.writes, values)
        self.finished, self.writes = tuple(finished), list(self._writes.values())

    def _is_late(self, term: Expr) -> bool:
        """Whether it needs a guest's result, which only the finish knows."""
        return any(read.tensor.name in self._results for read in find(Read, term))

    def _partial(self, fold: Fold, term: Expr, is_moments: bool) -> Tensor:
        key = is_moments or fold.combine, term
        if key not in self._writes:
            name, shape = f"{self._name} parts {len(self._writes)}", [a.extent for a in self._kept]
            dtype = term.dtype.computed
            self._writes[key] = Write(
                Tensor.dense(name, dtype, tuple(shape)),
                self._kept,
                promote(term, dtype),
                self._guard,
                fold.combine,
                sweeps=self._sweeps,
                partial="moments" if is_moments else "fold",
            )
        self.is_possible &= not self._is_late(term) and (self._guard is TRUE or not is_moments)
        return self._writes[key].tensor

    def _part(self, fold: Fold, term: Expr) -> Expr:
        """One part's value of the fold, from what its block stores."""
        for value in self._centred:
            tensor = self._partial(fold, value, is_moments=True)
            if body := from_moments(fold.combine, term, value, Read(tensor, self._kept)):
                return body
        return Read(self._partial(fold, term, is_moments=False), self._kept)

    def _after(
        self, earlier: list[Write], writes: Sequence[Write], values: dict[Expr, Expr]
    ) -> list[Write]:
        """A guest's writes in the finish, computing what they read of the `earlier` ones."""
        known = {Read(write.tensor, write.indices): write.as_read for write in earlier}

        def placed(expr: Expr) -> Expr:
            expr = substitute(substitute(expr, values), known)
            self.is_possible &= not self._is_late(expr)
            return expr

        return [write.mapped(placed) for write in writes]
