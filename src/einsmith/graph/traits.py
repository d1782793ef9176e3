"""Lowers one operation alone, to see whether it can be, and what its statements are like."""

from __future__ import annotations

from einsmith.graph.graph import LoweringContext
from einsmith.graph.sizes import Values
from einsmith.graph.subgraphs import Lowered, Placed
from einsmith.graph.values import Operation, Traits
from einsmith.ir.expr import Combine, Read
from einsmith.ir.program import Statement
from einsmith.ir.walk import find
from einsmith.ops.array import Declined


class Examiner:
    """Equal operations are lowered once."""

    def __init__(self, hints: Values, context: LoweringContext) -> None:
        self._hints, self._context = hints, context
        self._known: dict[str, Traits | Declined] = {}

    def traits(self, operation: Operation) -> Traits:
        """Raises `Declined` where the operator does."""
        subgraph = Placed([operation], operation.buffers, {}, self._hints, self._context).subgraph
        if subgraph.key not in self._known:
            try:
                self._known[subgraph.key] = _traits(subgraph.lower())
            except Declined as declined:
                self._known[subgraph.key] = declined
            except Exception as error:  # as when it needs a number for a size that varies
                self._known[subgraph.key] = Declined(f"its lowering failed: {error!r}")
        known = self._known[subgraph.key]
        if isinstance(known, Declined):
            raise known
        return known


def _traits(lowered: Lowered) -> Traits:
    statements = lowered.program.statements
    is_pointwise = not any(each.combine or each.is_scatter for each in statements)
    is_repeatable = is_pointwise and not lowered.is_random
    return Traits(any(map(_is_product, statements)), is_repeatable, lowered.is_random)


def _is_product(statement: Statement) -> bool:
    """A sum whose reads along it differ in their other axes, as a matrix and a vector."""
    reads = find(Read, statement.value)
    moving = {read.free for read in reads if not read.free.isdisjoint(statement.reduced)}
    return statement.combine is Combine.SUM and len(moving) > 1
