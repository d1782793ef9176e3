"""Whether a consumer can run on each tile of its producer (Halide's `compute_at`).

y[H, D] = p[H * 64 + D] + p[H * 64 + (D + 32) % 64]   ->   H reads only tile H of p
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from einsmith.ir.build import FALSE, TRUE
from einsmith.ir.expr import Axis, Const, Expr, Read, Size, Tensor, as_expr
from einsmith.ir.linear import bounds, slope
from einsmith.ir.walk import substitute
from einsmith.plan.faults import read_conditions
from einsmith.plan.group import Group, points

_MOST_TRIALS = 1024


@dataclass(frozen=True)
class TensorTiling:
    """Tile `first + t` holds the `size` elements from `t * size` along a tensor's flat `dims`."""

    dims: tuple[int, ...]
    size: int
    first: int = 0

    def position(self, tensor: Tensor, indices: tuple[Expr, ...]) -> Size:
        flat: Size = 0
        for dim in self.dims:
            flat = flat * tensor.shape[dim] + indices[dim]
        return flat + self.first * self.size


def tile_size(read: Read, dims: tuple[int, ...], axis: Axis) -> int:
    """How far along the flat `dims` the read moves with each step of `axis`; 0 if that varies."""
    step = slope(TensorTiling(dims, 1).position(read.tensor, read.indices), axis)
    return step if isinstance(step, int) else 0


def first_tile(group: Group, axis: Axis, tilings: Mapping[str, TensorTiling]) -> int | None:
    """The number n for which the group, at `axis`, reads only tile n + `axis` of those tensors."""
    found: set[int] = set()
    roots = dict.fromkeys(group.expressions, TRUE)
    for read, condition in read_conditions(roots, lambda r: r.tensor.name in tilings).items():
        tiling = tilings[read.tensor.name]
        start = 0 if axis.extent == 1 else axis * tiling.size
        offset = as_expr(tiling.position(read.tensor, read.indices) - start)
        if not offset.is_index or axis in offset.free:
            return None
        found |= _tiles(offset, condition, tiling.size)
    return found.pop() if len(found) == 1 else None


def _tiles(offset: Expr, condition: Expr, size: int) -> set[int]:
    """The tiles that an offset may fall in while its read counts, or at least two of them."""
    ends = {end // size for end in bounds(offset)}
    axes = sorted(offset.free, key=lambda axis: axis.name)
    extents = [axis.extent for axis in axes if isinstance(axis.extent, int)]
    if len(ends) == 1 or len(extents) < len(axes) or points(axes) > _MOST_TRIALS:
        return ends
    found = set()
    for at in itertools.product(*map(range, extents)):
        values = dict(zip(axes, at, strict=True))
        if substitute(condition, values) is not FALSE:
            if not isinstance(place := substitute(offset, values), Const):
                return ends
            found.add(int(place.value) // size)
    return found
