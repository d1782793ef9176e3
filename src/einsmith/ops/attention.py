"""Attention and its gradients, written so that they fuse as FlashAttention does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint
from einsmith.ops.array import (
    Array,
    Operand,
    as_array,
    call,
    define,
    require,
    same,
    where,
)
from einsmith.ops.builder import FEW_POINTS, Builder
from einsmith.ops.dropout import Dropout, survivor_scale
from einsmith.ops.types import widened
from einsmith.ops.views import reshape, transpose, unsqueeze

ScoreTerms = Callable[[], tuple[Array, Array]]
"""Makes the products of queries and keys, and the gradient of the scores."""


def is_near(query: Array, key: Array, left: int, right: int) -> Array:
    """Whether a key's position is in a query's window. -1 leaves a side open."""
    return (left < 0 or key >= query - left) & as_array(right < 0 or key <= query + right)


def band(rows: Size, keys: Size, shift: Operand, left: int = -1, right: int = 0) -> Array | None:
    """The mask of windows, for queries that stand `shift` further on than their numbers."""
    if left < 0 and right < 0:
        return None
    return define((rows, keys), lambda i, j: is_near(i + shift, j, left, right))


@dataclass(frozen=True)
class Attention:
    """The arrays are (batch, head, position, feature). Groups of queries may share a head."""

    b: Builder
    q: Array
    k: Array
    v: Array
    scale: float | None = None
    visible: Array | None = None
    """A mask that follows from positions, and so lets whole tiles be skipped."""
    bias: Array | None = None
    """Added to the scores; or, if bool, whether each counts."""
    cap: float = 0
    has_empty_rows: bool = False
    """Whether `visible` may hide every key from some query."""
    empty_logsumexp: float = 0
    """That of such a query. Its result is 0."""
    visible_by_query: Array | None = None
    """The same mask, if another spelling lets a loop over the queries skip more."""
    dropout: Dropout | None = None

    def __post_init__(self) -> None:
        q, k, v = self.q, self.k, self.v
        require(q.ndim == k.ndim == v.ndim == 4, "attention takes four dimensions")
        require(q.dtype is k.dtype is v.dtype, "queries, keys and values differ in type")
        require(q.dtype.is_float and q.dtype.bits > 8, "attention takes floats")
        sizes = [(q.shape[0], k.shape[0]), (q.shape[3], k.shape[3])]
        sizes += zip(k.shape[:3], v.shape[:3], strict=True)
        require(all(same(*pair) for pair in sizes), "queries, keys and values differ in shape")
        heads = hint(k.shape[1])
        require(heads and hint(q.shape[1]) % heads == 0, "the heads do not form groups")

    def forward(self) -> tuple[Array, Array]:
        """The result, and each row's logsumexp."""
        return self.forward_with_maximum()[:2]

    def forward_with_maximum(self) -> tuple[Array, Array, Array]:
        """With each row's greatest score too."""
        top, total, sums = self._fold()
        result = sums * self._rescaled(1 / total)
        logsumexp = widened(top) + call("log", widened(total))
        if self.bias is not None or self.has_empty_rows or self.k.shape[2] == 0:
            is_empty = widened(top) == -math.inf
            result = where(is_empty, 0, result)
            logsumexp = where(is_empty, self.empty_logsumexp, logsumexp)
        rows = self.q.shape[:3]
        return result.to(self.q.dtype), reshape(logsumexp, rows), reshape(widened(top), rows)

    def state(self) -> tuple[Array, Array, Array]:
        """Of the online softmax, for a merge with that of other keys. Empty rows sum to 0."""
        top, total, sums = map(widened, self._fold())
        total, sums = (where(top == -math.inf, 0, x) for x in (total, sums))
        return reshape(top, self.q.shape[:3]), reshape(total, self.q.shape[:3]), sums

    def _fold(self) -> tuple[Array, Array, Array]:
        """Each row's greatest score, its sum of weights, and its weighted sum of values."""
        b = self.b
        q, k = self.q, self._shared(self.k)
        # A small call stores its weights too, and has no matrix unit to round them for.
        is_small = b.size_dynamic and hint(q.numel * k.shape[2]) <= FEW_POINTS
        dtype = q.dtype.computed if is_small else q.dtype
        # The scores are no statement. Where no chain forms, the planner therefore stores the wide
        # products: a score rounded to 16 bits would change its weight by a large factor.
        scores = self._scores(self._wide_product(q, k).to(dtype))
        if self.visible is not None:
            scores = where(self.visible, scores, -math.inf)
        top = b.max(scores, -1, keepdim=True)
        weights = b.stored(call("exp", scores - top), "weights")
        total = b.sum(weights, -1, keepdim=True)
        if self.dropout:  # under a guard, a weight would take a fold more for empty rows
            weights = weights * self._dropped(as_array(1).to(dtype))
        return top, total, self._product(weights, transpose(self._shared(self.v), 2, 3))

    def backward(
        self, grad: Array, result: Array, logsumexp: Array, logsumexp_grad: Array | None = None
    ) -> tuple[Array, Array, Array, ScoreTerms]:
        """The gradients of queries, keys and values, and the way to the scores'."""
        q, k, v = self.q, self._shared(self.k), self._shared(self.v)
        drift = self.b.sum(widened(grad) * widened(result), -1, keepdim=True)
        if logsumexp_grad is not None:
            drift = drift - unsqueeze(logsumexp_grad, -1)

        def terms() -> tuple[Array, Array, Array]:
            products = self._wide_product(q, k).to(q.dtype)
            weights = call("exp", widened(self._scores(products)) - unsqueeze(logsumexp, -1))
            of_weights = self._dropped(self._rescaled(self._wide_product(grad, v)))
            return products, weights, weights * (of_weights - drift)

        def afresh() -> tuple[Array, Array]:
            products, _, of_scores = terms()  # products of its own, since these may be stored
            return products, self._masked(of_scores)

        products, weights, of_scores = terms()
        slopes = self._through_scores(products, of_scores)
        return (
            self._product(self._masked(slopes), transpose(k, 2, 3)) * self._factor,
            self._over_queries(slopes, q) * self._factor,
            self._rescaled(self._over_queries(self._dropped(weights), grad)),
            afresh,
        )

    @property
    def _factor(self) -> Array:
        width = self.q.shape[3]
        if self.scale is None and not isinstance(width, int):
            return call("rsqrt", width)
        return self.b.number(max(hint(width), 1) ** -0.5 if self.scale is None else self.scale)

    @property
    def _group(self) -> Size:
        heads, shared = self.q.shape[1], self.k.shape[1]
        group = hint(heads) // hint(shared)
        # A constant, even where the heads vary in number: only then is a group an axis of its own.
        return group if self.b.holds("eq", heads, shared * group) else heads // shared

    def _shared(self, x: Array) -> Array:
        shape = (*self.q.shape[:2], *x.shape[2:])
        return x.view(shape, lambda n, head, *at: (n, head // self._group, *at))

    def _product(self, x: Array, y: Array) -> Array:
        return self.b.sum(unsqueeze(x, 3) * unsqueeze(y, 2), -1)

    def _wide_product(self, x: Array, y: Array) -> Array:
        return self._product(widened(x), widened(y))

    def _scores(self, products: Array) -> Array:
        scores = products * self._factor
        if self.cap:
            scores = call("tanh", scores * (1 / self.cap)) * self.cap
        if self.bias is None:
            return scores
        if self.bias.dtype is BOOL:
            return where(self.bias, scores, -math.inf)
        return scores + self.bias.to(scores.dtype)

    def _through_scores(self, products: Array, grad: Array) -> Array:
        """The gradient of the scaled products, from that of the scores."""
        if not self.cap:
            return grad
        return grad * (1 - call("tanh", products * self._factor * (1 / self.cap)) ** 2)

    def _dropped(self, x: Array) -> Array:
        if self.dropout is None:
            return x
        return where(self.dropout.kept((*self.q.shape[:3], self.k.shape[2])), x, 0)

    def _rescaled(self, x: Array) -> Array:
        return x * survivor_scale(self.dropout.p) if self.dropout else x

    def _masked(self, x: Array, visible: Array | None = None) -> Array:
        """In the operands' own type, so that the product that follows keeps the matrix unit."""
        visible = self.visible if visible is None else visible
        return (x if visible is None else where(visible, x, 0)).to(self.q.dtype)

    def _over_queries(self, scores: Array, x: Array) -> Array:
        scores = self._masked(scores, self.visible_by_query)

        def term(n: Array, head: Array, j: Array, d: Array, member: Array, i: Array) -> Array:
            own = head * self._group + member
            return scores[n, own, i, j] * x[n, own, i, d]

        shape = (*self.k.shape[:3], x.shape[3], self._group, x.shape[2])
        return self.b.sum(define(shape, term), (4, 5))
