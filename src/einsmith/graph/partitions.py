"""Cuts a graph into partitions, each of which becomes one program.

The planner decides what is stored. A partition is then the operations of one of its kernels, back
to the stored buffers. It is planned again by itself, with its real layouts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from einsmith.graph.clusters import Partition, cluster
from einsmith.graph.fusion import FusionQuery
from einsmith.graph.graph import Graph, Order, live
from einsmith.graph.values import Buffer, Operation
from einsmith.graph.windows import windows

_MOST_BATCHED = 48


def cut_partitions(graph: Graph, query: FusionQuery) -> list[Partition]:
    """In the order in which they run."""
    order = {each: at for at, each in enumerate(live(graph.operations, graph.outputs))}
    readers: dict[Buffer, list[Operation]] = {}
    required = set(graph.outputs)
    for operation in order:
        for view in operation.operands:
            readers.setdefault(view.buffer, []).append(operation)
            if not view.is_fusible:
                required.add(view.buffer)
    required.update([*_around_updates(order, readers, required)])
    fusion = query.ask([*windows(order, readers, required)], graph.context)
    needed, kept = set(graph.outputs), []
    for partition in reversed(_batched(cluster(order, fusion), order)):
        if outputs := [each for each in partition.outputs if each in needed or each.overwrites]:
            kept.append(Partition(live(partition.operations, outputs), outputs))
            needed.update(view.buffer for view in kept[-1].loads)
    return kept[::-1]


def _around_updates(
    order: Order, readers: Mapping[Buffer, Sequence[Operation]], stored: set[Buffer]
) -> Iterator[Buffer]:
    """Each update, and what reads the old values but might be fused into a later operation.

    It may be fused into the update itself if it reads the view that is written, since the planner
    then sees that the two are one tensor.
    """
    latest = dict(order)
    for operation in reversed(latest):
        unstored = (b for b in operation.buffers if not (b.overwrites or b in stored))
        later = (latest[each] for buffer in unstored for each in readers.get(buffer, ()))
        latest[operation] = max(later, default=order[operation])
    for update, at in order.items():
        if target := update.target:
            yield from update.buffers
            for reader in readers[target.buffer]:
                views = {view for view in reader.operands if view.buffer is target.buffer}
                if latest[reader] >= at + (views == {target}):
                    yield from reader.buffers


def _batched(partitions: Iterable[Partition], order: Order) -> list[Partition]:
    """Neighbours with no product are built as one program, whose kernels may share a launch."""
    done: list[Partition] = []
    for partition in partitions:
        if done and not (partition.has_product or done[-1].has_product):
            both = Partition.of([done[-1], partition], order)
            if len(both.operations) <= _MOST_BATCHED and both.is_one_program:
                done[-1] = both
                continue
        done.append(partition)
    return done
