"""Stores whose contiguous run is made of both dims, as a pixel shuffle's is."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.gpu.product_layout import SHORT_RUNS
from einsmith.ir.expr import Size
from einsmith.ir.walk import find, hint, substitute
from einsmith.lower.tile import Store, Tile, TileDim


@dataclass(frozen=True)
class Weave:
    """The low digit of `old`'s second dim moves under its first, to make `new`'s second."""

    old: tuple[TileDim, TileDim]
    new: tuple[TileDim, TileDim]
    places: dict[TileDim, Size]


def weave(store: Store) -> Weave | None:
    has_varying_mask = any(variable.dims for variable in find(Tile, store.mask))
    if len(store.dims) != 2 or not store.offset.is_index or has_varying_mask:
        return None
    other, dim = store.dims
    origin = dict.fromkeys(store.offset.free, 0)

    def distance(along: TileDim, steps: int) -> int:
        first, last = (substitute(store.offset, origin | {along: at}) for at in (0, steps))
        return hint(last - first)

    run = distance(other, 1)
    if run not in SHORT_RUNS or run >= dim.extent or distance(dim, run - 1) != run - 1:
        return None
    high = TileDim(f"{dim.name}_high", dim.extent // run)
    woven = TileDim(f"{other.name}_woven", other.extent * run)
    return Weave((other, dim), (high, woven), {other: woven // run, dim: high * run + woven % run})
