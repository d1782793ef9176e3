"""Recurrences: statements that read their own tensors, or each other's, at earlier steps.

    h[B, T] = a[B, T] * select(0 < T, h[B, T - 1], 0) + x[B, T]

No field marks one. It is a cycle among a program's statements, which stand side by side in the
order of one step. So a pass may rewrite statements as usual, and then call `ordered`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from einsmith.ir.cycles import Dependence, aligned_dims, components, shift_along, stepping
from einsmith.ir.expr import Axis, Read, Size, Tensor
from einsmith.ir.linear import Linear
from einsmith.ir.program import Statement
from einsmith.ir.walk import substitute


@dataclass(frozen=True)
class Recurrence:
    """Its statements are definitions with no guard. A narrow float stays float32 between steps."""

    statements: tuple[Statement, ...]
    dims: tuple[int, ...]
    """For each statement, the dimension of its tensor that the steps run along."""
    is_reversed: bool

    @cached_property
    def dim_of(self) -> dict[str, int]:
        """The same, by the tensor's name."""
        return {s.tensor.name: dim for s, dim in zip(self.statements, self.dims, strict=True)}

    @property
    def length(self) -> Size:
        return self.axis(self.statements[0]).extent

    def axis(self, statement: Statement) -> Axis:
        return statement.axes[self.dim_of[statement.tensor.name]]

    def lag(self, statement: Statement, read: Read) -> int:
        """How many steps earlier a member reads a member."""
        return abs(Linear.of(read.indices[self.dim_of[read.tensor.name]]).constant)

    @cached_property
    def depths(self) -> dict[str, int]:
        """For each member, the greatest lag at which it is read. Those above 0 are the state."""
        depths = dict.fromkeys(self.dim_of, 0)
        for statement in self.statements:
            for read in (read for read in statement.reads if read.tensor.name in depths):
                depths[read.tensor.name] = max(depths[read.tensor.name], self.lag(statement, read))
        return depths

    @cached_property
    def independent(self) -> list[dict[str, int]]:
        """The axes along which no value moves, each as its dimension in every member."""
        reads = _dependences(self.statements, range(len(self.statements)))
        found: list[dict[str, int]] = []
        for dims in aligned_dims(0, len(self.statements[0].axes), reads):
            named = {self.statements[at].tensor.name: dim for at, dim in dims.items()}
            is_new = all(named.items().isdisjoint(each.items()) for each in (self.dim_of, *found))
            if is_new and not any(shift_along(read, dims) for read in reads):
                found.append(named)
        return found

    def at(self, statement: Statement, position: Size) -> Statement:
        """A member at one position, as the statement of a tensor without that dimension.

        It still reads the whole tensors.
        """
        axis, tensor = self.axis(statement), statement.tensor
        axes = tuple(each for each in statement.axes if each is not axis)
        part = Tensor.dense(tensor.name, tensor.dtype, tuple(each.extent for each in axes))
        value = substitute(statement.value, {axis: position})
        rank = statement.rank and axes.index(statement.axes[statement.rank])
        return replace(statement, tensor=part, axes=axes, value=value, rank=rank)


def has_recurrence(statements: Sequence[Statement]) -> bool:
    """Whether some statement reads what it, or a later one, defines."""
    later = {statement.tensor.name for statement in statements if not statement.is_scatter}
    for statement in statements:
        if any(read.tensor.name in later for read in statement.reads):
            return True
        later.discard(statement.tensor.name)
    return False


def sections(statements: Sequence[Statement]) -> list[Statement | Recurrence]:
    """The statements with each cycle as one recurrence, each after what it reads."""
    if not has_recurrence(statements):
        return list(statements)
    definer = _definers(statements, range(len(statements)))
    sources = [
        {definer[read.tensor.name] for read in statement.reads if read.tensor.name in definer}
        for statement in statements
    ]
    found: list[Statement | Recurrence] = []
    for members in components(sources):
        first = statements[members[0]]
        if len(members) == 1 and members[0] not in sources[members[0]]:
            found.append(first)
            continue
        steps = stepping(members, len(first.axes), _dependences(statements, members))
        assert steps is not None, f"the cycle through {first.tensor.name} has no step"
        own = tuple(statements[at] for at in steps.order)
        found.append(
            Recurrence(own, tuple(steps.dims[at] for at in steps.order), steps.is_reversed)
        )
    return found


def members(section: Statement | Recurrence) -> tuple[Statement, ...]:
    return section.statements if isinstance(section, Recurrence) else (section,)


def recurrences(statements: Sequence[Statement]) -> list[Recurrence]:
    return [each for each in sections(statements) if isinstance(each, Recurrence)]


def recurrent_names(statements: Sequence[Statement]) -> set[str]:
    """The tensors of every recurrence."""
    return {name for each in recurrences(statements) for name in each.dim_of}


def ordered(statements: Sequence[Statement]) -> list[Statement]:
    """In the order that a program needs. No scatter may stand between a cycle's statements."""
    return [statement for section in sections(statements) for statement in members(section)]


def _definers(statements: Sequence[Statement], places: Iterable[int]) -> dict[str, int]:
    return {statements[at].tensor.name: at for at in places if not statements[at].is_scatter}


def _dependences(statements: Sequence[Statement], cycle: Sequence[int]) -> list[Dependence]:
    definer, found = _definers(statements, cycle), []
    for at in cycle:
        axes = statements[at].axes
        for read in (read for read in statements[at].reads if read.tensor.name in definer):
            shifts = tuple(_shift(Linear.of(index), axes) for index in read.indices)
            found.append(Dependence(at, definer[read.tensor.name], shifts))
    return found


def _shift(index: Linear, axes: tuple[Axis, ...]) -> tuple[int, int] | None:
    dims = (dim for dim, axis in enumerate(axes) if index.terms == {axis: 1})
    return next(((dim, index.constant) for dim in dims), None)
