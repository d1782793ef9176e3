"""The chain skeleton: FlashAttention's loop, for any scores, row folds and second product.

softmax(q @ k.T) @ v   ->   for J_step:  s = dot(q, k_tile);  new = max(top, s along J)
                                         p = exp(s - new);  decay = exp(top - new);  top = new
                                         total = total * decay + sum(p along J)
                                         o = o * decay + dot(p, v_tile)

With few rows, blocks or warps each take some of the steps, and their states are merged
(flash-decoding).
"""

from __future__ import annotations

from einsmith.ir.build import apply, cast
from einsmith.ir.expr import Combine, Expr
from einsmith.lower.accumulate import fold_dim
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chain_block import ChainBlock
from einsmith.lower.distance_chain import DistanceChainBlock
from einsmith.lower.masks import tile_edges
from einsmith.lower.split_chain import SplitChainBlock
from einsmith.lower.split_floats import is_split
from einsmith.lower.tile import Assign, Dot, Tile, TileDim
from einsmith.plan.chain import chain
from einsmith.plan.distances import distances_of


class _OneRowBlock(ChainBlock):
    """Its products are sums on the vector unit. Each key keeps its own total until the end."""

    @property
    def _total_dims(self) -> tuple[TileDim, ...]:
        return (self.j, *self.wide_dims)

    def _add(self, dot: Dot) -> None:
        tile, (a, b) = dot.tile, (cast(side, dot.tile.dtype) for side in (dot.a, dot.b))
        if dot.k is self.j:
            self.builder.emit(Assign(tile, apply("fma", a, b, tile)))
            return
        sums = fold_dim(self.builder, Combine.SUM, apply("mul", a, b), (self.j, dot.k), dot.k)
        self.builder.emit(Assign(tile, sums if dot.fresh else apply("add", tile, sums)))

    def _finished(self, sums: Tile) -> Expr:
        is_total = sums.dims != self.score_dims
        return fold_dim(self.builder, Combine.SUM, sums, sums.dims, self.j) if is_total else sums


def lower_chain(builder: KernelBuilder) -> None:
    found = chain(builder.group)
    assert found is not None
    (rows, cols), middle = builder.spans(), builder.nest().span
    kind = SplitChainBlock if is_split(builder.schedule, builder.device) else ChainBlock
    if builder.schedule.takes_distance_dots and distances_of(found):
        kind = DistanceChainBlock
    kind = kind if rows.dims else _OneRowBlock
    with builder.grid(rows, cols) as (others, row, col):
        slacks = tile_edges(found.passes[0], middle.axes).values()
        if any(slack.terms[middle.axes[0]] < 0 for slack in slacks):
            # Under a causal mask the last rows take longest, so they should start first.
            row = builder.bind("rows", rows.count - 1 - row, rows.count)
        block = kind(builder, found, rows, middle, cols, others, row, col)
        block.run()
        for write in builder.group.writes:
            builder.write(write, block.env, block.wide_dims)
