"""Imports the calls of `flex_attention` and of its gradient, which hold traced functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node

from einsmith.ir.dtypes import BOOL
from einsmith.ops.array import Array, full, require, where
from einsmith.ops.block_masks import BlockMask, listed_kinds
from einsmith.ops.builder import Builder
from einsmith.ops.flex_attention import FlexAttention
from einsmith.ops.registry import run_lowering
from einsmith.ops.score_gradients import read_gradient
from einsmith.ops.types import widened
from einsmith.torch.compile.point_graphs import PointGraph, ScorePoint
from einsmith.torch.eager_ops.entry import follow_pytorch

_FORWARD, _BACKWARD = "flex_attention", "flex_attention_backward"
_BLOCK_MASK = {_FORWARD: 4, _BACKWARD: 9}
"""Its place among the arguments. After it come the scale, options, and what is captured."""
_LISTS = slice(2, 6)
"""In a block mask: the counts and the columns of the partial blocks, and then of the full ones."""
_WHOLE = 1 << 30
"""The side of the one block that stands for no block mask."""


def is_flex(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and str(node.target) in _BLOCK_MASK


def simplify_block_masks(graph: Graph) -> None:
    """Fixes the sides of blocks, by a guard if need be, and drops the lists that nothing reads.

    Those by column take a sort to make.
    """
    for node in filter(is_flex, graph.nodes):
        at = _BLOCK_MASK[str(node.target)]
        mask = list(node.args[at])
        mask[-3:-1] = (int(n.meta["val"]) if isinstance(n, Node) else n for n in mask[-3:-1])
        first = _LISTS.start if mask[-3:-1] == [_WHOLE, _WHOLE] else _LISTS.stop
        mask[first:-3] = [None] * len(mask[first:-3])
        node.update_arg(at, tuple(mask))


def flex_call(node: Node) -> tuple[FlexOperator, tuple[Any, ...]]:
    """The operator, and the arguments that it takes."""
    name, args = str(node.target), list[Any](node.args)
    at = _BLOCK_MASK[name]
    mask, scale, options, *captured = args[at:]
    require(len(captured) == 2 and not node.kwargs, "its arguments are not the usual ones")
    require(isinstance(scale, int | float), "its scale varies")

    def function(holder: Node) -> PointGraph:
        return PointGraph.of(operator.attrgetter(str(holder.target))(node.graph.owning_module))

    count = 1 if name == _FORWARD else 2
    graphs = tuple(map(function, (mask[-1], *args[at - count : at])))
    base = math.e if options.get("BACKEND") == "FLASH" and _flash_is_natural() else 2.0
    op = FlexOperator(name, graphs, float(scale), (mask[-3], mask[-2]), base)
    return op, (args[: at - count], [*mask[_LISTS]], *map(list, captured))


def _flash_is_natural() -> bool:
    """Whether this PyTorch expects natural logarithms under that option, and else binary ones."""
    from torch.nn.attention.flex_attention import flex_attention

    inner = (getattr(each, "co_varnames", ()) for each in flex_attention.__code__.co_consts)
    return any("stats_are_log2" in names for names in inner)


@dataclass(frozen=True)
class FlexOperator:
    name: str
    graphs: tuple[PointGraph, ...]
    """`mask_mod`, `score_mod`, and for the gradient that of `score_mod`."""
    scale: float
    sides: tuple[int, int]
    base: float
    """Of the logarithms that its statistics are."""

    @property
    def is_elementwise(self) -> bool:
        return False

    def lower(self, builder: Builder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        follow_pytorch(builder)
        return run_lowering(self._lower, builder, args, kwargs)

    def _lower(self, b: Builder, tensors: Any, lists: Any, of_score: Any, of_mask: Any) -> Any:
        q, k, v, *saved = tensors
        k, v = (x.expand((q.shape[0], *x.shape[1:])) for x in (k, v))
        if not saved:  # keys and values may be narrower, as in a cache
            k, v = (x.to(q.dtype) if x.dtype.bits < q.dtype.bits else x for x in (k, v))
        point = ScorePoint((*q.shape[:3], k.shape[2]))
        function = _ScoreMod(b, point, self.graphs[1:], of_score)
        visible = by_query = point.spread(self.graphs[0](b, *point.position, *of_mask)[0])
        require(visible.dtype is BOOL, "its mask_mod gives no bools")
        if pairs := [(lists[at], lists[at + 1]) for at in (0, 2) if lists[at] is not None]:
            kinds = listed_kinds(b, visible.shape[2:], self.sides, pairs)
            blocks = BlockMask(b, visible, self.sides, kinds)
            visible = blocks.visible(3)
            by_query = blocks.visible(2) if saved else visible
        attention = FlexAttention(
            b, q, k, v, self.scale, visible, visible_by_query=by_query, function=function
        )
        if saved:
            return self._gradients(attention, function, tensors[1], *saved)
        result, *statistics = attention.forward_with_maximum()
        return result, *(x * (1 / math.log(self.base)) for x in statistics)

    def _gradients(
        self, attention: FlexAttention, function: _ScoreMod, keys: Array, *saved: Any
    ) -> tuple[Array | None, ...]:
        b, unit = attention.b, math.log(self.base)
        result, logsumexp, grad, logsumexp_grad = saved
        of_q, *shared, score_terms = attention.gradients(
            full(result.shape, 0, result.dtype) if grad is None else grad,
            result,
            logsumexp * unit,
            None if logsumexp_grad is None else logsumexp_grad * (1 / unit),
        )
        if keys.shape[0] == 1 and attention.q.shape[0] != 1:
            shared = [b.sum(widened(x), 0, keepdim=True) for x in shared]
        assert attention.visible is not None
        products, of_scores = score_terms()
        found = function.captured_gradients(
            attention.scaled(products), of_scores, attention.visible
        )
        return of_q, *shared, *found


@dataclass(frozen=True)
class _ScoreMod:
    b: Builder
    point: ScorePoint
    graphs: Sequence[PointGraph]
    captured: Sequence[Any]

    def __call__(self, scores: Array) -> Array:
        point = self.point
        given = point.of(scores), *point.position, *self.captured
        return point.spread(self.graphs[0](self.b, *given)[0])

    def gradient(self, scores: Array, grad: Array) -> Array:
        found = self._joint(scores, grad)[0]
        return self.point.spread(0.0 if found is None else found)

    def captured_gradients(self, scores: Array, grad: Array, visible: Array) -> list[Array | None]:
        def summed(x: Array, found: Any) -> Array:
            reads = [(at, where(visible, values, 0)) for at, values in self.point.reads(found)]
            return read_gradient(self.b, x, reads, grad.dtype)

        pairs = zip(self.captured, self._joint(scores, widened(grad))[5:], strict=True)
        return [None if found is None else summed(x, found) for x, found in pairs]

    def _joint(self, scores: Array, grad: Array) -> list[Any]:
        """The gradients of the score, of the four indices, and of what is captured."""
        point = self.point
        given = point.of(scores), *point.position, point.of(grad), *self.captured
        return self.graphs[1](self.b, *given)
