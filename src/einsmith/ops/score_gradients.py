"""The gradient of a tensor that attention's scores read, such as a bias or a table of them."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.autodiff.rules import Contribution, under
from einsmith.autodiff.score_sums import Sides, summed_in_tiles
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.walk import substitute
from einsmith.language.values import Value
from einsmith.ops.array import Array, axes_of, full, same
from einsmith.ops.builder import Builder
from einsmith.ops.views import permute, reshape

ScoreRead = tuple[Sequence[Array], Array]
"""For each score, the indices of the element that it reads, and what it adds to its gradient."""


def over_axes(axes: Sequence[Axis], value: Expr) -> Array:
    """The array whose element is `value` with its indices for `axes`."""
    shape = [axis.extent for axis in axes]
    return Array(shape, lambda at: Value(substitute(value, dict(zip(axes, at, strict=True)))))


def read_gradient(b: Builder, like: Array, reads: Sequence[ScoreRead], operands: DType) -> Array:
    """`operands` is the type in which tiles of scores are multiplied."""
    target = Tensor.dense("bias", like.dtype.computed, like.shape)
    total = full(like.shape, 0, target.dtype)

    def define(name: str, axes: tuple[Axis, ...], value: Expr, summed: tuple[Axis, ...]) -> Read:
        x = over_axes((*axes, *summed), value)
        x = b.sum(x, range(len(axes), x.ndim)) if summed else b.stored(x, name)
        assert x.tensor is not None
        return Read(x.tensor, axes)

    for indices, values in reads:
        axes = axes_of(values.shape, "S")
        at = [0 if axis.extent == 1 else axis for axis in axes]
        read = Read(target, tuple(as_expr(index.at(at).expr) for index in indices))
        is_pairwise = read.free.issuperset(axes[2:])
        term = values.to(operands if is_pairwise else target.dtype).at(at).expr
        whole = Contribution(read, axes, (), term)
        total = _added(b, total, summed_in_tiles(whole, Sides(*axes[2:]), define))
    return total


def _added(b: Builder, total: Array, part: Contribution) -> Array:
    """Sums along the axes on which the element does not depend, a chain's own first."""
    axes, places = part.axes, part.read.indices
    idle = [dim for dim, axis in enumerate(axes) if axis not in part.read.free]
    sums = over_axes(axes, under(part.path, part.term)).to(total.dtype)
    for dims in filter(None, (idle[-1:], idle[:-1])):
        sums = b.sum(sums, dims, keepdim=True)
    pairs = [(at, size) for at, size in zip(places, total.shape, strict=True) if size != 1]
    own = [axes.index(at) for at, size in pairs if at in axes and same(at.extent, size)]
    if len(set(own)) == len(pairs) == len(axes) - len(idle):
        return total + reshape(permute(sums, [*own, *idle]), total.shape)
    indices = [over_axes(axes, at).view(sums.shape, lambda *at: at) for at in places]
    return b.scatter(total, indices, sums, Combine.SUM, checked=False)
