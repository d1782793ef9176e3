"""Turns the planner's kernels, made of statements, into partitions of whole operations."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from einsmith.graph.fusion import Fusion
from einsmith.graph.graph import Order, cone
from einsmith.graph.updates import UpdateHazards
from einsmith.graph.values import Buffer, Operation, View


@dataclass(frozen=True, eq=False)
class Partition:
    operations: list[Operation]
    outputs: list[Buffer]

    @staticmethod
    def of(parts: Iterable[Partition], order: Order) -> Partition:
        parts = list(parts)
        operations = sorted({op for part in parts for op in part.operations}, key=order.__getitem__)
        outputs = {buffer for part in parts for buffer in part.outputs}
        return Partition(operations, [b for op in operations for b in op.buffers if b in outputs])

    @cached_property
    def loads(self) -> list[View]:
        """The operands that it reads from memory."""
        own = set(self.operations)
        views = (view for operation in self.operations for view in operation.operands)
        return [view for view in views if view.buffer.producer not in own or not view.is_fusible]

    @property
    def has_product(self) -> bool:
        return any(operation.traits.is_product for operation in self.operations)

    @property
    def is_one_program(self) -> bool:
        """A program takes each view as a tensor of its own, and cannot see that two overlap."""
        targets = {op.target.buffer.memory: op.target for op in self.operations if op.target}
        return all(
            view.buffer not in self.outputs and targets.get(view.buffer.memory, view) == view
            for view in self.loads
        )


def cluster(order: Order, fusion: Fusion, hazards: UpdateHazards) -> list[Partition]:
    """In an order in which they can run."""
    stored = set(fusion.stored)
    while True:
        clusters = _Clusters(order, stored)
        needed = (own for run, own in hazards.joint.items() if not clusters.join(run))
        if missing := {buffer for own in needed for buffer in own} - stored:
            stored |= missing
            continue
        once = (operation for operation in order if not operation.traits.is_repeatable)
        apart = [operation for operation in once if not clusters.join([operation])]
        if not apart:
            break
        # Their readers cannot all be in one program.
        stored.update(buffer for operation in apart for buffer in operation.buffers)
    for writers in fusion.kernels:
        clusters.join(writers)
    return clusters.partitions


class _Clusters:
    """At first, a partition for each operation that has a stored result."""

    def __init__(self, order: Order, stored: set[Buffer]) -> None:
        self._order = order
        self.partitions = [
            Partition(cone([operation], order, stored.__contains__), outputs)
            for operation in order
            if (outputs := [buffer for buffer in operation.buffers if buffer in stored])
        ]
        self._owners: dict[Operation, set[Partition]] = {operation: set() for operation in order}
        for partition in self.partitions:
            for operation in _owned(partition):
                self._owners[operation].add(partition)

    def join(self, operations: Iterable[Operation]) -> bool:
        """Merges the partitions that own these operations, unless that makes a cycle."""
        parts = {partition for each in operations for partition in self._owners[each]}
        if len(parts) < 2:
            return True
        places = [*map(self.partitions.index, parts)]
        span, whole = slice(min(places), max(places) + 1), Partition.of(parts, self._order)
        between = [each for each in self.partitions[span] if each not in parts]
        ordered = self._sorted([*between, whole]) if whole.is_one_program else None
        if ordered:
            self.partitions[span] = ordered
            for operation in _owned(whole):
                self._owners[operation] = self._owners[operation] - parts | {whole}
        return bool(ordered)

    def _sorted(self, partitions: list[Partition]) -> list[Partition] | None:
        """Each after those that it reads, and an update after the readers of the old values."""
        writers = {buffer: at for at, each in enumerate(partitions) for buffer in each.outputs}
        updaters = {buffer.overwrites: at for buffer, at in writers.items() if buffer.overwrites}
        sorter = TopologicalSorter[int]()
        for at, partition in enumerate(partitions):
            buffers = {view.buffer for view in partition.loads}
            sorter.add(at, *(writers[buffer] for buffer in buffers if buffer in writers))
            for later in {updaters[buffer] for buffer in buffers if buffer in updaters} - {at}:
                sorter.add(later, at)
        try:
            sorter.prepare()
        except CycleError:
            return None
        ready: list[tuple[int, int]] = []
        ordered = []
        while sorter.is_active():
            for at in sorter.get_ready():
                heapq.heappush(ready, (self._order[partitions[at].operations[-1]], at))
            _, first = heapq.heappop(ready)
            ordered.append(partitions[first])
            sorter.done(first)
        return ordered


def _owned(partition: Partition) -> list[Operation]:
    """A repeatable operation belongs only where it is stored. Others may hold copies of it."""
    writers = {buffer.producer for buffer in partition.outputs}
    return [op for op in partition.operations if op in writers or not op.traits.is_repeatable]
