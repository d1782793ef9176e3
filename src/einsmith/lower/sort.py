"""The sort skeleton: each block sorts whole rows in one tile, and stores the first of each."""

from __future__ import annotations

from einsmith.ir.build import identity, select
from einsmith.ir.expr import Combine
from einsmith.ir.walk import hint
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Sort


def lower_sort(builder: KernelBuilder) -> None:
    (fold,), (write,) = builder.group.folds, builder.group.writes
    (rows, cols), along = builder.spans(), builder.nest().span
    assert along.dim is not None
    dims = along.dims + rows.dims if builder.schedule.flip else rows.dims + along.dims
    with builder.grid(rows, cols) as (others, row, _):
        env = others & rows.env(row) & along.env(0)
        least = identity(Combine.MAX, fold.dtype)
        terms = select(along.env(0).valid, builder.value(fold.body, env), least)
        tile = builder.tile("sorted", dims, fold.dtype)
        builder.emit(Sort(tile, terms, along.dim, hint(along.total)))
        builder.write(write, env & IndexEnv({fold: tile}), dims)
