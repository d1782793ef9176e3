"""Long float sums within one tile, added in blocks so that they do not drift."""

from __future__ import annotations

import math

from einsmith.ir.build import apply, const
from einsmith.ir.expr import Axis, Combine, as_expr
from einsmith.lower.blocking import BLOCK
from einsmith.targets.cpu.loops import Counter, Fetch, For, Node, Put, Slot, fetch, transform
from einsmith.targets.cpu.rolling import extent_of, rolled
from einsmith.targets.cpu.storage import Storage


class BlockedLoop:
    """A loop over `axis` that folds into the vectors `parts`.

    If it is a long sum, the parts start again with each block, and `totals` hold the earlier ones.
    """

    def __init__(
        self, storage: Storage, combine: Combine, axis: Axis, parts: list[Fetch], slot: Slot
    ) -> None:
        self.axis, self.parts, self.slot = axis, parts, slot
        self.totals: list[Fetch] = []
        array = parts[0].array
        if combine is Combine.SUM and array.dtype.is_float and extent_of(axis) > 2 * BLOCK:
            totals = storage.local(f"{array.name}_blocks", array.dtype, len(parts) * slot.extent)
            self.totals = [fetch(totals, part.offset) for part in parts]

    def of(self, steps: list[Put]) -> tuple[Node, ...]:
        """Does `steps` at each turn, and leaves the whole fold in the parts."""
        if not self.totals:
            return rolled(steps, [self.axis])
        axis, count = self.axis, extent_of(self.axis)
        most = max(BLOCK, math.isqrt(count))
        # A length that divides the loop needs no copy of the steps for the last block.
        length = next((n for n in range(most, most // 2, -1) if count % n == 0), most)
        block = Counter(f"{axis.name}_block", count // length, axis)
        turn, last = (Counter(axis.name, extent, axis) for extent in (length, count % length))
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
