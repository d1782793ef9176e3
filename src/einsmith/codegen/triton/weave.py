"""Stores whose contiguous run is made of both lanes, as a pixel shuffle's is."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.codegen.gpu.product_layout import SHORT_RUNS
from einsmith.ir.expr import Size
from einsmith.ir.walk import hint, substitute
from einsmith.lower.tile import Lane, Store


@dataclass(frozen=True)
class Weave:
    """The low digit of `old`'s second lane moves under its first, to make `new`'s second."""

    old: tuple[Lane, Lane]
    new: tuple[Lane, Lane]
    places: dict[Lane, Size]


def weave(store: Store) -> Weave | None:
    if len(store.lanes) != 2 or not store.offset.is_index:
        return None
    other, lane = store.lanes
    origin = dict.fromkeys(store.offset.free, 0)

    def distance(along: Lane, steps: int) -> int:
        first, last = (substitute(store.offset, origin | {along: at}) for at in (0, steps))
        return hint(last - first)

    run = distance(other, 1)
    if run not in SHORT_RUNS or run >= lane.extent or distance(lane, run - 1) != run - 1:
        return None
    high = Lane(f"{lane.name}_high", lane.extent // run)
    woven = Lane(f"{other.name}_woven", other.extent * run)
    return Weave(
        (other, lane), (high, woven), {other: woven // run, lane: high * run + woven % run}
    )
