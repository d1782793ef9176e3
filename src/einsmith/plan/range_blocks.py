"""Each row's range of keys as a block mask, so that a chain visits only the tiles that it reaches.

    a[I] <= J < b[I]   ->   first[I // 64] <= J < last[I // 64], and the rows' own test at the edges

A table holds, for each block of rows, the keys that any of them sees and those that all see.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from einsmith.ir.build import all_of, apply, cast, const, maximum, minimum, select
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor, as_expr, ceil_div
from einsmith.ir.program import Statement
from einsmith.ir.ragged import AxisRange, guarded_by
from einsmith.ir.walk import substitute
from einsmith.language.source import fresh_name

_BLOCK = 64


@dataclass
class RangeBlocks:
    names: set[str]
    add: Callable[[Statement], None]
    changed: Collection[Tensor]
    """The tensors that scatters write."""
    _made: dict[Statement, Tensor] = field(default_factory=dict)

    def masks(
        self, along: AxisRange, row: Axis, gate: list[Expr], is_transposed: bool
    ) -> tuple[list[Expr], Expr]:
        """Conditions for the members of the rows that pass `gate`, and for a row to have any.

        They bound the keys; or if `is_transposed`, for a fold along the rows, they bound those.
        """
        key, extent = along.axis, along.axis.extent
        batch = sorted(along.owners - {row}, key=lambda axis: axis.name)
        clamped = (maximum(minimum(end, extent), 0) for end in (along.start, along.stop))
        own = [guarded_by(gate, as_expr(end), as_expr(0)) for end in clamped]
        start, stop = self._table("row ends", own, (*batch, row))

        # Each is a maximum. A row with no keys adds none, and its stop of 0 lets no tile be full.
        block, within = Axis("block", ceil_div(row.extent, _BLOCK)), Axis("row", _BLOCK)
        place = block * _BLOCK + within
        ends = [select(apply("lt", start, stop), extent - start, 0), stop, start, extent - stop]
        inside = apply("lt", place, row.extent)
        ends = [select(inside, substitute(as_expr(end), {row: place}), 0) for end in ends]
        found = self._table("block ends", ends, (*batch, block), within)
        first, last, full_first, full_last = (substitute(e, {block: row // _BLOCK}) for e in found)

        def holds(low: Size, high: Size) -> list[Expr]:
            return [apply("le", low, key), apply("lt", key, high)]

        has_keys, own_keys = apply("lt", start, stop), all_of(holds(start, stop))
        if not is_transposed:
            is_seen = apply("or", all_of(holds(full_first, extent - full_last)), own_keys)
            return [*holds(extent - first, last), is_seen], has_keys
        keys = Axis("keys", ceil_div(extent, _BLOCK))
        edges = (extent - found[0], (keys + 1) * _BLOCK), (keys * _BLOCK, found[1])
        meets = all_of(apply("lt", *pair) for pair in edges)
        ends = [select(meets, end, 0) for end in (block.extent - block, block + 1)]
        found = self._table("key block ends", ends, (*batch, keys), block)
        first, last = (substitute(end, {keys: key // _BLOCK}) for end in found)
        reached = [
            apply("le", (block.extent - first) * _BLOCK, row),
            apply("lt", row, last * _BLOCK),
        ]
        return [*reached, own_keys], has_keys

    def _table(
        self, name: str, values: list[Size] | list[Expr], axes: tuple[Axis, ...], *reduced: Axis
    ) -> list[Expr]:
        """The values, or their maxima over `reduced`, from one tensor that statements share."""
        side, plain = (
            Axis("side", len(values)),
            [Axis(f"I{d}", a.extent) for d, a in enumerate(axes)],
        )
        value: Expr = const(0, INT64)
        for at, each in enumerate(values):
            value = select(apply("eq", side, at), each, value)
        value = cast(substitute(value, dict(zip(axes, plain, strict=True))), INT32)
        shape = tuple(axis.extent for axis in (side, *axes))
        combine = Combine.MAX if reduced else None
        key = Statement(Tensor.dense(name, INT32, shape), (side, *plain), value, combine, reduced)
        if key not in self._made or any(read.tensor in self.changed for read in key.reads):
            self._made[key] = replace(key.tensor, name=fresh_name(name, self.names))
            self.add(replace(key, tensor=self._made[key], is_stored=True))
        reads = (Read(self._made[key], (as_expr(at), *axes)) for at in range(len(values)))
        return [cast(read, INT64) for read in reads]
