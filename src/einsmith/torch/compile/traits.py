"""Tries the table on one operation, and reads from its statements how it may be fused."""

from __future__ import annotations

from einsmith.ir.expr import Combine, Read
from einsmith.ir.program import Program, Statement
from einsmith.ir.walk import find
from einsmith.ops.array import Declined
from einsmith.torch.compile.sizes import Values
from einsmith.torch.compile.subgraphs import Placed, unbroadcast
from einsmith.torch.compile.values import Operation, Traits


class Examiner:
    """Equal operations are lowered once."""

    def __init__(self, hints: Values) -> None:
        self._hints = hints
        self._known: dict[str, tuple[Traits, set[str]] | Declined] = {}

    def traits(self, operation: Operation) -> Traits:
        """Raises `Declined` where the table does."""
        placed = Placed([operation], operation.buffers, {}, self._hints)
        key = placed.subgraph.key
        if key not in self._known:
            try:
                lowered = placed.subgraph.lower()
            except Declined as declined:
                self._known[key] = declined
            except Exception as error:  # as when it needs a number for a size that varies
                self._known[key] = Declined(f"its lowering failed: {error!r}")
            else:
                is_random = any(map(callable, lowered.sources.values()))
                self._known[key] = _traits(lowered.program, is_random)
        known = self._known[key]
        if isinstance(known, Declined):
            raise known
        traits, names = known
        aligned = (
            view
            for view in operation.operands
            if (tensor := placed.inputs.get(unbroadcast(view))) and tensor.name in names
        )
        return Traits(traits.is_product, traits.is_light, traits.is_random, frozenset(aligned))


def _traits(program: Program, is_random: bool) -> tuple[Traits, set[str]]:
    """With the names of the aligned inputs."""
    statements = program.statements
    is_light = not any(each.combine or each.is_scatter for each in statements)
    names = {tensor.name for tensor in program.inputs if tensor.shape == program.outputs[0].shape}
    for statement in statements:
        names -= {read.tensor.name for read in statement.reads if not _is_own(read, statement)}
    return Traits(any(map(_is_product, statements)), is_light, is_random), names


def _is_own(read: Read, statement: Statement) -> bool:
    pairs = zip(read.indices, statement.axes, strict=False)
    is_alike = read.tensor.shape == statement.tensor.shape
    return is_alike and all(index is axis or axis.extent == 1 for index, axis in pairs)


def _is_product(statement: Statement) -> bool:
    """A sum whose reads along it differ in their other axes, as a matrix and a vector."""
    reads = find(Read, statement.value)
    moving = {read.free for read in reads if not read.free.isdisjoint(statement.reduced)}
    return statement.combine is Combine.SUM and len(moving) > 1
