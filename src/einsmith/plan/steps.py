"""The general form of a recurrence: one step is a program, whose kernels are launched for each.

    h[T] = tanh(w @ h[T - 1])   ->   for step in range(T):  h[step] = tanh(w @ h[step - 1])

A state that is not a result lives in a ring of its last few steps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from einsmith.ir.build import minimum, promote
from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Expr, Read, Size, Sym, Tensor, as_expr
from einsmith.ir.program import Program, Repeat, Statement
from einsmith.ir.walk import hint, rewrite_each
from einsmith.plan.group import Group, Write
from einsmith.plan.stages import Sweep

_MOST_STEPS = 2**30


@dataclass(frozen=True)
class _StepPlace:
    """Where one step of a tensor lies: at `index` in the dimension `dim` of `whole`."""

    whole: Tensor
    dim: int
    index: Size

    def tensor(self, name: str) -> Tensor:
        whole, dim = self.whole, self.dim
        shape, strides = (each[:dim] + each[dim + 1 :] for each in (whole.shape, whole.strides))
        return Tensor(name, whole.dtype, shape, strides, whole.alignment)

    def read(self, indices: tuple[Expr, ...]) -> Read:
        return Read(self.whole, (*indices[: self.dim], as_expr(self.index), *indices[self.dim :]))


class StepProgram:
    """One step of a sweep. Its results are slices, which `placed` puts in their tensors."""

    def __init__(self, sweep: Sweep, program: Program) -> None:
        self._sweep, cycle = sweep, sweep.recurrence
        name, length = cycle.statements[0].tensor.name, cycle.length
        step = Sym(f"step of {name}", min(hint(length) // 2 + 1, _MOST_STEPS))
        self.repeat = Repeat(step, length)
        count = minimum(step, length - 1)  # which shows that it is in bounds
        self._position = length - 1 - count if cycle.is_reversed else count
        self._slots: dict[str, _StepPlace] = {}
        self._histories = {each.tensor.name: self._history(each) for each in cycle.statements}
        self._current: dict[str, Tensor] = {}
        self._statements: list[Statement] = []
        for statement in cycle.statements:
            self._add(statement)
        written = dict.fromkeys(each.tensor for each in self._statements)
        reads = (read.tensor for each in self._statements for read in each.reads)
        finals = sweep.finals.values()
        self.program = replace(
            program,
            inputs=tuple(tensor for tensor in dict.fromkeys(reads) if tensor not in written),
            statements=tuple(self._statements),
            outputs=tuple(t for t in written if t.name in self._slots or t in finals),
        )

    def _history(self, statement: Statement) -> Tensor | None:
        """Where later steps read it."""
        cycle, tensor = self._sweep.recurrence, statement.tensor
        if not (depth := cycle.depths[tensor.name]):
            return None
        if tensor.name in self._sweep.kept and not tensor.dtype.is_narrow_float:
            return tensor
        shape = cycle.at(statement, 0).tensor.shape
        slots = min(depth, hint(cycle.length) if isinstance(cycle.length, int) else depth) + 1
        dtype = tensor.dtype.computed if tensor.dtype.is_float else tensor.dtype
        return Tensor.dense(f"{tensor.name} ring", dtype, (slots, *shape))

    def _slot(self, tensor: Tensor, position: Size) -> _StepPlace:
        history = self._histories[tensor.name]
        if history is None or history == tensor:
            return _StepPlace(tensor, self._sweep.recurrence.dim_of[tensor.name], position)
        return _StepPlace(history, 0, position % history.shape[0])

    def _add(self, statement: Statement) -> None:
        sweep, tensor = self._sweep, statement.tensor
        cycle, name = sweep.recurrence, tensor.name

        def located(read: Read) -> Expr | None:
            if (dim := cycle.dim_of.get(read.tensor.name)) is None:
                return None
            others = read.indices[:dim] + read.indices[dim + 1 :]
            if cycle.lag(statement, read):
                return promote(self._slot(read.tensor, read.indices[dim]).read(others), read.dtype)
            return promote(Read(self._current[read.tensor.name], others), read.dtype)

        located_value = rewrite_each(Read, statement.value, located)
        part = cycle.at(replace(statement, value=located_value), self._position)
        slots = [self._slot(tensor, self._position)] if self._histories[name] else []
        if name in sweep.kept and self._histories[name] != tensor:
            slots.append(_StepPlace(tensor, cycle.dim_of[name], self._position))
        homes = [slot.tensor(f"{slot.whole.name} step") for slot in slots]
        self._slots |= {home.name: slot for home, slot in zip(homes, slots, strict=True)}
        homes += [sweep.finals[name]] if name in sweep.finals else []
        if tensor.dtype.is_narrow_float and not part.reduced:
            # Were it stored on its way to the state, that would be rounded at each step.
            wide = replace(part.tensor, dtype=FLOAT32)
            part = replace(part, tensor=wide, value=promote(part.value, FLOAT32))
        if not homes or homes[0].dtype is not part.tensor.dtype:
            homes.insert(0, replace(part.tensor, name=f"{name} now"))
        self._statements.append(replace(part, tensor=homes[0]))
        self._current[name] = homes[0]
        for home in homes[1:]:
            value = promote(Read(self._current[name], part.axes), home.dtype)
            self._statements.append(Statement(home, part.axes, value))

    def placed(self, group: Group) -> Group:
        def moved(read: Read) -> Expr | None:
            slot = self._slots.get(read.tensor.name)
            return slot.read(read.indices) if slot else None

        def write(own: Write) -> Write:
            own = own.mapped(lambda expr: rewrite_each(Read, expr, moved))
            if slot := self._slots.get(own.tensor.name):
                return replace(own, tensor=slot.whole, indices=slot.read(own.indices).indices)
            return own

        if partials := group.partials:
            apart = partials.apart and self.placed(partials.apart)
            partials = replace(partials, finish=self.placed(partials.finish), apart=apart)
        writes = tuple(map(write, group.writes))
        return replace(group, writes=writes, partials=partials, repeat=self.repeat)
