"""Turns the planner's kernels, made of statements, into partitions of whole operations."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from einsmith.graph.fusion import Fusion
from einsmith.graph.values import Buffer, Operation, View

Order = dict[Operation, int]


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


def cone(roots: Iterable[Operation], stored: Container[Buffer], order: Order) -> list[Operation]:
    """The roots and the operations that they need, back to the stored buffers, in order."""
    found = set(roots)
    pending = list(found)
    while pending:
        for view in pending.pop().operands:
            producer = view.buffer.producer
            is_needed = producer in order and view.buffer not in stored
            if producer and is_needed and producer not in found:
                found.add(producer)
                pending.append(producer)
    return sorted(found, key=order.__getitem__)


def cluster(window: Sequence[Operation], fusion: Fusion, earlier: set[Buffer]) -> list[Partition]:
    """In an order in which they can run. `earlier` holds the buffers that are stored already."""
    order = {operation: at for at, operation in enumerate(window)}
    stored = fusion.stored - earlier
    while True:
        clusters = _Clusters(order, stored, earlier)
        once = (operation for operation in window if not operation.traits.is_repeatable)
        apart = next((operation for operation in once if not clusters.join([operation])), None)
        if apart is None:
            break
        stored |= set(apart.buffers) - earlier  # its readers cannot all be in one program
    for writers in fusion.kernels:
        clusters.join(writers)
    return clusters.partitions


class _Clusters:
    """At first, a partition for each operation that has a stored result."""

    def __init__(self, order: Order, stored: set[Buffer], earlier: set[Buffer]) -> None:
        self._order, loaded = order, stored | earlier
        self.partitions = [
            Partition(cone([operation], loaded, order), outputs)
            for operation in order
            if (outputs := [buffer for buffer in operation.buffers if buffer in stored])
        ]

    def join(self, operations: Collection[Operation]) -> bool:
        """Merges the partitions that own these operations, unless that makes a cycle."""
        parts = [each for each in self.partitions if any(_owns(each, op) for op in operations)]
        if len(parts) < 2:
            return True
        whole = Partition.of(parts, self._order)
        rest = [each for each in self.partitions if each not in parts]
        ordered = self._sorted([*rest, whole]) if whole.is_one_program else None
        self.partitions = ordered or self.partitions
        return ordered is not None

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


def _owns(partition: Partition, operation: Operation) -> bool:
    """A repeatable operation belongs only where it is stored. Others may hold copies of it."""
    if operation.traits.is_repeatable:
        return any(buffer.producer is operation for buffer in partition.outputs)
    return operation in partition.operations
