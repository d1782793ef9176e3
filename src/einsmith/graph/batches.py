"""Horizontal fusion of equal partitions: those that are independent share a launch.

f(a); g(a); f(b); g(b); f(c); g(c)   ->   f(a | b | c);  g(a | b | c)

An optimizer's step has one of each for every parameter. The program is planned and built once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from einsmith.graph.clusters import Partition
from einsmith.graph.graph import Graph
from einsmith.graph.sizes import Values, value_at
from einsmith.graph.subgraphs import Placed
from einsmith.graph.values import Buffer
from einsmith.ops.array import Declined

_LEAST_COPIES = 3
_FEW_ELEMENTS = 1024
_MOST_ADDRESSES = 160
"""For one launch. Each thread picks its own among them, and parameters may take 4 KB."""

_Item = TypeVar("_Item")


def gather_batches(
    partitions: Sequence[Partition], graph: Graph, hints: Values
) -> Iterator[list[Partition]]:
    """The partitions in an order in which they can run, with most of them alone in their lists."""
    outputs = set(graph.outputs)
    partitions = _with_counters_late(partitions, hints)
    for may_move, neighbours in groupby(partitions, lambda each: _may_move(each, outputs, hints)):
        run = [*neighbours]
        batches = _by_level(run, graph, hints) if may_move and len(run) >= _LEAST_COPIES else []
        if all(len(batch) < _LEAST_COPIES for batch in batches):
            batches = [[each] for each in run]
        for batch in batches:
            yield from [batch] if len(batch) >= _LEAST_COPIES else ([each] for each in batch)


def in_launches(members: Sequence[_Item], tensors: int) -> Iterator[Sequence[_Item]]:
    """A batch in nearly equal parts, where each member takes that many tensors."""
    launches = math.ceil(len(members) / max(_MOST_ADDRESSES // max(tensors, 1), 1))
    size = math.ceil(len(members) / launches)
    return (members[at : at + size] for at in range(0, len(members), size))


def _with_counters_late(partitions: Sequence[Partition], hints: Values) -> list[Partition]:
    """Small work on inputs that only updates read, such as a batch norm's count, waits for them.

    Between two products it would take a launch of its own.
    """
    readers: dict[Buffer, list[int]] = {}
    updaters: dict[Buffer, int] = {}
    for at, partition in enumerate(partitions):
        for view in partition.loads:
            readers.setdefault(view.buffer, []).append(at)
        updaters |= {each.overwrites: at for each in partition.outputs if each.overwrites}
    updates = set(updaters.values())

    def place(at: int) -> float:
        partition = partitions[at]
        later = [reader for each in partition.outputs for reader in readers.get(each, ())]
        loaded = [view.buffer for view in partition.loads]
        is_free = at not in updates and not any(each.producer for each in loaded)
        if not (
            later and is_free and updates.issuperset(later) and _may_move(partition, (), hints)
        ):
            return at
        return min([*later, *(updaters[each] for each in loaded if each in updaters)]) - 0.5

    return [partitions[at] for at in sorted(range(len(partitions)), key=place)]


def _may_move(partition: Partition, outputs: Collection[Buffer], hints: Values) -> bool:
    """Not one with a large temporary: a batch would keep those of all its members alive at once."""
    return not partition.has_product and all(
        each.overwrites
        or each in outputs
        or math.prod(value_at(size, hints) for size in each.shape) <= _FEW_ELEMENTS
        for each in partition.outputs
    )


def _by_level(run: Sequence[Partition], graph: Graph, hints: Values) -> list[list[Partition]]:
    """A partition's level is above those that it reads, and those whose operands it overwrites."""
    written: dict[Buffer, int] = {}
    read: dict[Buffer, int] = {}
    batches: dict[tuple[int, Hashable], list[Partition]] = {}
    for partition in run:
        loaded = {view.buffer for view in partition.loads}
        below = [written.get(buffer, 0) for buffer in loaded]
        below += [read.get(each.overwrites, 0) for each in partition.outputs if each.overwrites]
        level = 1 + max(below, default=0)
        written |= dict.fromkeys(partition.outputs, level)
        read |= {buffer: max(read.get(buffer, 0), level) for buffer in loaded}
        batches.setdefault((level, _kind(partition, graph, hints)), []).append(partition)
    return [batches[key] for key in sorted(batches, key=lambda key: key[0])]


def _kind(partition: Partition, graph: Graph, hints: Values) -> Hashable:
    """Members differ only in their tensors, so they share their sizes and scalar parameters."""
    try:
        placed = Placed(partition.operations, partition.outputs, {}, hints, graph.context)
    except Declined:
        return partition
    return placed.subgraph.key, tuple(placed.symbols), tuple(placed.passed)
