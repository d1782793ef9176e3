"""A chain whose distances run as its products do: on register tiles, from shared operands."""

from __future__ import annotations

from einsmith.devices.instructions import instructions_for
from einsmith.ir.build import const, promote
from einsmith.ir.expr import Expr, Fold, Size
from einsmith.lower.chain_block import ChainBlock, score_depth
from einsmith.lower.contract import operand
from einsmith.lower.span import IndexEnv, ReductionNest
from einsmith.lower.tile import Dot
from einsmith.plan.distances import distances_of

_LEAST_DEPTH = 16


class DistanceChainBlock(ChainBlock):
    def _prepare_score(self, fold: Fold) -> None:
        if fold not in distances_of(self.found):
            super()._prepare_score(fold)
            return
        span = self.builder.span(fold.axes, score_depth(fold, _LEAST_DEPTH, gpu=True))
        self.nests[fold] = ReductionNest.of(fold.axes, span, 1)

    def _score(self, fold: Fold, values: dict[Expr, Size], cols: Size) -> Expr:
        difference = distances_of(self.found).get(fold)
        if difference is None:
            return super()._score(fold, values, cols)
        builder, nest, dtype = self.builder, self.nests[fold], fold.dtype.computed
        name = next(i.name for i in instructions_for(builder.device) if not i.is_matrix_unit)
        tile = builder.let("score", const(0, dtype), self.score_dims)
        with builder.steps(nest, self.env) as (term,):
            at = IndexEnv(values | term.values, term.valid)
            a, b = (operand(builder, side, at, dtype) for side in (difference.a, difference.b))
            sizes = self.down.filled, cols, term.filled
            builder.emit(Dot(tile, a, b, nest.span.dims[0], name, *sizes, power=difference.power))
        return promote(tile, fold.dtype)
