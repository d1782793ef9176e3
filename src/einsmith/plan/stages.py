"""Cuts a program at its recurrences, into stages that are planned apart.

    a = exp(g);  h = a * h[T - 1] + x;  y = sum(h * c)   ->   one sweep of h and y, with `a` inlined

A pointwise statement is computed again in each stage that needs it. Any other runs as late as it
can, which is next to its readers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeAlias

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Expr, Read, Tensor, as_expr
from einsmith.ir.factors import is_product
from einsmith.ir.linear import Linear
from einsmith.ir.program import Program, Statement, live
from einsmith.ir.recurrences import Recurrence, members, ordered, sections
from einsmith.ir.walk import rewrite_each, substitute
from einsmith.plan.faults import separate_checks
from einsmith.plan.group import elements
from einsmith.plan.recurrent.frame import RecurrenceFrame
from einsmith.plan.recurrent.group import RecurrenceGroup

_DEEPEST_INLINED = 40
_NO_STEPS = -1
"""Stands for the dimension of the steps, in a follower that is finished only after the last."""
_SHRINKS = 4
"""A reduction joins a recurrence only if its result is this many times smaller than the state."""


@dataclass(frozen=True)
class Sweep:
    """A recurrence in the general form. Its statements read only each other and stored tensors.

    After the cycle come its *followers*: statements that read it at their own step or an earlier
    one, and that nothing in the cycle reads. They spare it from storing its state.
    """

    recurrence: Recurrence
    kept: frozenset[str]
    """The tensors to store at every step."""
    finals: Mapping[str, Tensor]
    """For those that are read only at the last step: where that step goes."""


Stage: TypeAlias = Program | Sweep | RecurrenceGroup


def stages(program: Program, chip: Device | None) -> list[Stage]:
    """A recurrence whose state fits on `chip` is a group. Any other is in the general form."""
    visible = {tensor.name for tensor in (*program.inputs, *program.outputs)}
    checked, faults = separate_checks(live(program.statements, visible))
    statements = ordered([replace(s, fault=faults.get(s.tensor.name, "")) for s in checked])
    return _Cutter(program, statements, visible, chip).stages()


class _Cutter:
    def __init__(
        self, program: Program, statements: list[Statement], visible: set[str], chip: Device | None
    ) -> None:
        self.program, self.visible, self.chip = program, visible, chip
        self.frames: dict[Tensor, RecurrenceFrame] = {}
        """Those of the recurrences that stay on the chip, by their first tensors."""
        self.scattered = {each.tensor.name for each in statements if each.is_scatter}
        self.floating: dict[str, Statement] = {}
        """The pointwise statements that no stage stores, in order."""
        self.inlined: dict[str, Expr] = {}
        """Their values, in terms of the others."""
        self.finals: dict[str, tuple[Tensor, int]] = {}
        """Where a recurrence has left a tensor's last step, and the dimension that this lacks."""
        self.parts: list[Statement | Recurrence] = []
        found = sections(statements)
        invariant = {name for part in found for name in _read_at_every_step(part)}
        for part in found:
            if (
                isinstance(part, Recurrence)
                or part.tensor.name in invariant
                or not self._floats(part)
            ):
                self.parts.append(part)

    def _floats(self, statement: Statement) -> bool:
        name = statement.tensor.name
        touched = {name, *(read.tensor.name for read in statement.reads)}
        is_fixed = statement.reduced or statement.is_stored or statement.guard is not TRUE
        if is_fixed or statement.fault or name in self.visible or touched & self.scattered:
            return False
        if (value := self._inline(statement.value)).depth > _DEEPEST_INLINED:
            return False
        self.floating[name], self.inlined[name] = statement, value
        return True

    def _inline(self, value: Expr) -> Expr:
        def placed(read: Read) -> Expr | None:
            if (name := read.tensor.name) not in self.floating:
                return None
            places = zip(self.floating[name].axes, read.indices, strict=True)
            return substitute(self.inlined[name], dict(places))

        return rewrite_each(Read, value, placed)

    def _whole(self, statement: Statement) -> Statement:
        """With the floating statements inlined."""
        indices = statement.indices and tuple(map(self._inline, statement.indices))
        value, guard = self._inline(statement.value), self._inline(statement.guard)
        return replace(statement, value=value, guard=guard, indices=indices)

    def _reads(self, part: Statement | Recurrence) -> list[Read]:
        return [read for statement in members(part) for read in self._whole(statement).reads]

    def _repeat_recurrences(self) -> None:
        """A sum over an early state may also need small results of a later recurrence, as in the
        delta rule's gradient. The early one then runs again after it, and stores no state."""
        cycles = [part for part in self.parts if isinstance(part, Recurrence)]
        for early, late in combinations(cycles, 2):
            states, rivals, after = _largest(early), _largest(late), set(late.dim_of)
            readers: list[Statement | Recurrence] = []
            for part in self.parts[self.parts.index(late) :]:
                if not after.isdisjoint(names := {read.tensor.name for read in self._reads(part)}):
                    after.update(each.tensor.name for each in members(part))
                    readers += [part] * bool(names & states)
            sums = [s for s in readers if isinstance(s, Statement) and s.reduced]
            both = (r.tensor.name in rivals for each in sums for r in self._reads(each))
            if not sums or len(sums) < len(readers) or any(both) or states & self.visible:
                continue
            again = {
                each.tensor: replace(
                    each.tensor, name=f"{each.tensor.name} again {len(self.parts)}"
                )
                for each in early.statements
            }
            copy = replace(
                early, statements=tuple(self._renamed(s, again) for s in early.statements)
            )
            if self._frame(copy):
                self.parts = [
                    self._renamed(p, again) if isinstance(p, Statement) and p in sums else p
                    for p in self.parts
                ]
                self.parts.insert(self.parts.index(late) + 1, copy)

    def _frame(self, cycle: Recurrence) -> RecurrenceFrame | None:
        return RecurrenceFrame.of(cycle, self.chip, self.program.assumptions) if self.chip else None

    def _renamed(self, statement: Statement, tensors: Mapping[Tensor, Tensor]) -> Statement:
        def moved(read: Read) -> Expr:
            return Read(tensors.get(read.tensor, read.tensor), read.indices, read.checked)

        value = rewrite_each(Read, self._inline(statement.value), moved)
        return replace(
            statement, tensor=tensors.get(statement.tensor, statement.tensor), value=value
        )

    def stages(self) -> list[Stage]:
        if not self.scattered:
            self._repeat_recurrences()
        # One may take another out of `parts`.
        every = [part for part in self.parts if isinstance(part, Recurrence)]
        cycles = [self._with_followers(part) for part in every if part in self.parts]
        runs = self._runs(cycles)
        found: list[Stage] = []
        for number, run in enumerate(runs):
            later: list[Statement | Recurrence] = [*cycles[number:]]
            later.extend(each for own in runs[number + 1 :] for each in own)
            if run:
                wanted = {read.tensor.name for part in later for read in self._reads(part)}
                found.append(self._program(number, run, wanted))
            if number < len(cycles):
                reads = [read for part in later[1:] for read in self._reads(part)]
                found.append(self._sweep(cycles[number], reads))
        return found

    def _with_followers(self, cycle: Recurrence) -> Recurrence:
        """Takes them out of `parts`."""
        start = self.parts.index(cycle)
        grown = replace(cycle, statements=tuple(map(self._whole, cycle.statements)))
        frame = self._frame(grown)
        unready, has_passed = set[str](), False
        for part in self.parts[start + 1 :]:
            if isinstance(part, Statement) and part.is_scatter:
                break
            names = {read.tensor.name for read in self._reads(part)}
            is_next = not names & (unready | self.scattered)
            whole, dims = tuple(map(self._whole, members(part))), tuple[int, ...]()
            if isinstance(part, Recurrence):
                joins = is_next and not (has_passed or self.scattered)
                if (
                    frame
                    and joins
                    and (wider := frame.with_recurrence(replace(part, statements=whole)))
                ):
                    frame, dims = wider, part.dims
                has_passed |= not dims
            elif is_next and frame:
                is_stored = not self.visible.isdisjoint(names & grown.dim_of.keys())
                if wider := frame.with_follower(whole[0], is_stored):
                    frame, dim = wider, wider.step_dim(part.tensor)
                    dims = (_NO_STEPS if dim is None else dim,)
            elif is_next and (dim := _follows_along(grown, whole[0])) is not None:
                dims = (dim,)
            if dims:
                grown = replace(grown, statements=grown.statements + whole, dims=grown.dims + dims)
                self.parts.remove(part)
            elif (
                self.scattered or isinstance(part, Recurrence) or names & {*unready, *grown.dim_of}
            ):
                unready.update(each.tensor.name for each in members(part))
        self.parts[start] = grown
        if frame:
            self.frames[grown.statements[0].tensor] = frame
        return grown

    def _runs(self, cycles: list[Recurrence]) -> list[list[Statement]]:
        """The other statements: those before each recurrence, and those after the last."""
        runs: list[list[Statement]] = [[] for _ in range(len(cycles) + 1)]
        needed_by: dict[str, int] = {}
        for number, cycle in reversed(list(enumerate(cycles))):
            needed_by |= {read.tensor.name: number for read in self._reads(cycle)}
        position = len(cycles)
        for part in reversed(self.parts):
            if isinstance(part, Recurrence):
                position -= 1
                continue
            # No statement may move past a scatter.
            number = position if self.scattered else needed_by.get(part.tensor.name, len(cycles))
            runs[number].append(part)
            for name in (read.tensor.name for read in self._reads(part)):
                needed_by[name] = min(needed_by.get(name, number), number)
        return [run[::-1] for run in runs]

    def _moved(self, read: Read) -> Expr | None:
        if read.tensor.name not in self.finals:
            return None
        final, dim = self.finals[read.tensor.name]
        return Read(final, read.indices[:dim] + read.indices[dim + 1 :])

    def _program(self, number: int, run: list[Statement], wanted: set[str]) -> Program:
        statements: list[Statement] = []
        copies: dict[str, Tensor] = {}

        def renamed(read: Read) -> Expr | None:
            if (name := read.tensor.name) not in self.floating:
                return self._moved(read)
            return Read(copies[name], read.indices)

        def add(statement: Statement) -> None:
            for name in (read.tensor.name for read in statement.reads):
                if name in self.floating and name not in copies:
                    # Two stages may each store it, and not alike.
                    own = self.floating[name]
                    copies[name] = replace(own.tensor, name=f"{name} {number}" if number else name)
                    add(replace(own, tensor=copies[name]))
            value, guard, *indices = (rewrite_each(Read, e, renamed) for e in statement.expressions)
            places = tuple(indices) if statement.is_scatter else None
            statements.append(replace(statement, value=value, guard=guard, indices=places))

        for statement in run:
            add(statement)
        written = dict.fromkeys(each.tensor for each in statements)
        defined = {each.tensor for each in statements if not each.is_scatter}
        used = [*(read.tensor for each in statements for read in each.reads), *written]
        needed = wanted | self.visible | self.scattered
        return replace(
            self.program,
            inputs=tuple(tensor for tensor in dict.fromkeys(used) if tensor not in defined),
            statements=tuple(statements),
            outputs=tuple(tensor for tensor in written if tensor.name in needed),
        )

    def _sweep(self, cycle: Recurrence, later: list[Read]) -> Sweep | RecurrenceGroup:
        own = (replace(s, value=rewrite_each(Read, s.value, self._moved)) for s in cycle.statements)
        cycle = replace(cycle, statements=tuple(own))
        last = as_expr(0 if cycle.is_reversed else cycle.length - 1)
        kept, finals = set[str](), {}
        for statement, dim in zip(cycle.statements, cycle.dims, strict=True):
            tensor = statement.tensor
            reads = (read for read in later if read.tensor == tensor)
            steps = {read if dim == _NO_STEPS else read.indices[dim] for read in reads}
            if tensor.name in self.visible | self.scattered or steps - {last}:
                kept.add(tensor.name)
            elif steps:
                shape = tensor.shape[:dim] + tensor.shape[dim + 1 :]
                finals[tensor.name] = Tensor.dense(f"{tensor.name} last", tensor.dtype, shape)
                self.finals[tensor.name] = finals[tensor.name], dim
        if (frame := self.frames.get(cycle.statements[0].tensor)) is None:
            return Sweep(cycle, frozenset(kept), finals)
        tensors = [each.tensor for each in cycle.statements]
        group = frame.finished(
            (each for each in tensors if each.name in kept),
            {each: finals[each.name] for each in tensors if each.name in finals},
        )
        return group.mapped(lambda value: rewrite_each(Read, value, self._moved))


def _largest(cycle: Recurrence) -> set[str]:
    most = max(elements(each.tensor) for each in cycle.statements)
    return {each.tensor.name for each in cycle.statements if elements(each.tensor) == most}


def _read_at_every_step(part: Statement | Recurrence) -> Iterator[str]:
    """The tensors of which a recurrence reads the same elements again and again."""
    if isinstance(part, Recurrence):
        for statement in part.statements:
            reads = statement.reads
            yield from (r.tensor.name for r in reads if part.axis(statement) not in r.free)


def _follows_along(cycle: Recurrence, statement: Statement) -> int | None:
    """The dimension along which a statement can run in step with the cycle, if it gains by that."""
    reads = [read for read in statement.reads if read.tensor.name in cycle.dim_of]
    if not reads or statement.fault or statement.is_stored or statement.guard is not TRUE:
        return None
    steps = [Linear.of(read.indices[cycle.dim_of[read.tensor.name]]) for read in reads]
    for dim, axis in enumerate(statement.axes):
        if axis.extent == cycle.length and _are_behind(steps, axis, cycle.is_reversed):
            return dim if _gains(statement, axis, reads) else None
    return None


def _are_behind(steps: Iterable[Linear], axis: Axis, is_reversed: bool) -> bool:
    sign = -1 if is_reversed else 1
    return all(step.terms == {axis: 1} and -1 <= sign * step.constant <= 0 for step in steps)


def _gains(statement: Statement, axis: Axis, reads: list[Read]) -> bool:
    size, state = elements(statement.tensor), max(elements(read.tensor) for read in reads)
    if not statement.reduced:
        return size <= state
    # A product with one matrix for all steps is faster afterwards, over all of them at once.
    weights = (r for r in statement.reads if axis not in r.free and r.free & set(statement.reduced))
    return size * _SHRINKS <= state and not (is_product(statement) and any(weights))
