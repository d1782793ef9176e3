"""Cuts a graph into partitions, each of which becomes one program.

The planner decides what is stored. A partition is then the operations of one of its kernels, back
to the stored buffers. It is planned again by itself, with its real layouts.
"""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.graph.batches import gather_batches
from einsmith.graph.clusters import Partition, cluster
from einsmith.graph.fusion import FusionQuery
from einsmith.graph.graph import Graph, Order, live
from einsmith.graph.sizes import Values
from einsmith.graph.updates import update_hazards
from einsmith.graph.values import Buffer, Operation
from einsmith.graph.windows import windows

_MOST_JOINED = 48
_MOST_FUSED = 160
"""Far more than a window holds."""


def cut_partitions(graph: Graph, query: FusionQuery, hints: Values) -> list[list[Partition]]:
    """In the order in which they run. Those in one list are a batch."""
    order = {each: at for at, each in enumerate(live(graph.operations, graph.outputs))}
    readers: dict[Buffer, list[Operation]] = {}
    stored = [buffer for each in order if each.is_stored for buffer in each.buffers]
    required = {*graph.outputs, *stored}
    for operation in order:
        for view in operation.operands:
            readers.setdefault(view.buffer, []).append(operation)
            if not view.is_fusible:
                required.add(view.buffer)
    hazards = update_hazards(order, readers, required)
    required |= hazards.stored
    fusion = query.ask([*windows(order, readers, required, hints)], graph.context)
    _cut_long_chains(order, fusion.stored)
    needed, kept = {*graph.outputs, *stored}, []
    batches = gather_batches(cluster(order, fusion, hazards), graph, hints)
    for batch in reversed(_with_neighbours(batches, order)):
        members = []
        for partition in batch:
            if outputs := [each for each in partition.outputs if each in needed or each.overwrites]:
                members.append(Partition(live(partition.operations, outputs), outputs))
                needed.update(view.buffer for view in members[-1].loads)
        kept.append(members)
    return [batch for batch in reversed(kept) if batch]


def _cut_long_chains(order: Order, stored: set[Buffer]) -> None:
    """Each window may fuse all of its part of a chain, which would leave the whole one program."""
    cones: dict[Operation | None, set[Operation]] = {}
    for operation in order:
        fused = (view.buffer.producer for view in operation.operands if view.buffer not in stored)
        cones[operation] = {operation}.union(*(cones.get(each, ()) for each in fused))
        if len(cones[operation]) >= _MOST_FUSED:
            stored.update(operation.buffers)


def _with_neighbours(batches: Iterable[list[Partition]], order: Order) -> list[list[Partition]]:
    """Lone neighbours with no product are built as one program, and may share a launch."""
    done: list[list[Partition]] = []
    for batch in batches:
        pair = [*done[-1], *batch] if done else []
        if len(pair) == 2 and not any(each.has_product for each in pair):
            both = Partition.of(pair, order)
            if len(both.operations) <= _MOST_JOINED and both.is_one_program:
                done[-1] = [both]
                continue
        done.append(batch)
    return done
