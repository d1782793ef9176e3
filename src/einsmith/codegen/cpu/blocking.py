"""Long float sums within one tile, added in blocks so that they do not drift."""

from __future__ import annotations

import math

from einsmith.codegen.cpu.loops import Fetch, For, LoopCounter, Node, Put, Slot, fetch, transform
from einsmith.codegen.cpu.rolling import extent_of, rolled
from einsmith.codegen.cpu.storage import ArrayStorage
from einsmith.ir.build import apply, const
from einsmith.ir.expr import Axis, Combine, as_expr
from einsmith.lower.blocking import BLOCK


class BlockedLoop:
    """A loop over `axis` whose steps fold into vectors, each by its own `Combine`.

    Those of a long sum are the `parts`. They start again with each block, and `totals` hold the
    blocks before.
    """

    def __init__(
        self, storage: ArrayStorage, axis: Axis, vectors: dict[Fetch, Combine], slot: Slot
    ) -> None:
        self.axis, self.slot = axis, slot
        sums = [v for v, combine in vectors.items() if combine is Combine.SUM and v.dtype.is_float]
        self.parts = sums if extent_of(axis) > BLOCK else []
        self.totals = [
            fetch(storage.local(f"{part.array.name}_blocks", part.dtype, slot.extent), slot)
            for part in self.parts
        ]

    def of(self, steps: list[Put]) -> tuple[Node, ...]:
        """Does `steps` in each iteration, and leaves the whole fold in the parts."""
        if not self.totals:
            return rolled(steps, [self.axis])
        axis, count = self.axis, extent_of(self.axis)
        most = max(BLOCK // 2, math.isqrt(count))
        # A length that divides the loop needs no copy of the steps for the last block.
        length = next((n for n in range(most, most // 2, -1) if count % n == 0), most)
        block = LoopCounter(f"{axis.name}_block", count // length, axis)
        turn, last = (LoopCounter(axis.name, extent, axis) for extent in (length, count % length))
        body = (
            *rolled(transform(steps, {axis: as_expr(block * length + turn)}), [turn]),
            *self._added(self.totals, self.parts),
            *self._cleared(self.parts),
        )
        rest: tuple[Node, ...] = ()
        if last.extent:
            rest = rolled(transform(steps, {axis: as_expr(block.extent * length + last)}), [last])
        loop = For(block, block.extent, body)
        return (*self._cleared(self.totals), loop, *rest, *self._added(self.parts, self.totals))

    def _added(self, targets: list[Fetch], terms: list[Fetch]) -> list[Put]:
        pairs = zip(targets, terms, strict=True)
        return [Put(a.array, a.offset, apply("add", a, b), self.slot) for a, b in pairs]

    def _cleared(self, targets: list[Fetch]) -> list[Put]:
        return [Put(each.array, each.offset, const(0, each.dtype), self.slot) for each in targets]
