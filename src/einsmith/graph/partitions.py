"""Cuts a graph into partitions, each of which becomes one program.

The planner decides what is stored. A partition is then the operations of one of its kernels, back
to the stored buffers. Planning a long graph whole would plan each layer anew, so it is shown a
window of operations at a time, and equal windows get one answer.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence

from einsmith.graph.clusters import Order, Partition, cluster, cone
from einsmith.graph.fusion import FusionQuery
from einsmith.graph.graph import Graph, live
from einsmith.graph.values import Buffer, Operation

_WINDOW = 64
_LOOKAHEAD = 16
"""A window's last operations are planned without their readers, so the next takes them again."""
_MOST_DEFERRED = 48
_MOST_BATCHED = 48


def cut_partitions(graph: Graph, query: FusionQuery) -> list[Partition]:
    """In the order in which they run."""
    order = {each: at for at, each in enumerate(live(graph.operations, graph.outputs))}
    needed, kept = set(graph.outputs), []
    for partition in reversed(_batched(_Partitioner(graph, order, query).run(), order)):
        if outputs := [each for each in partition.outputs if each in needed or each.overwrites]:
            kept.append(Partition(live(partition.operations, outputs), outputs))
            needed.update(view.buffer for view in kept[-1].loads)
    return kept[::-1]


class _Partitioner:
    def __init__(self, graph: Graph, order: Order, query: FusionQuery) -> None:
        self._context, self._order, self._query = graph.context, order, query
        self._readers: dict[Buffer, list[Operation]] = {}
        for operation in order:
            for view in operation.operands:
                self._readers.setdefault(view.buffer, []).append(operation)
        self._required = {*graph.outputs, *self._unindexable(), *self._around_updates(graph)}
        """The buffers that are stored whatever the planner says."""
        self._stored: set[Buffer] = set()
        self._waiting = self._undeferred()
        self._finished: set[Operation] = set()

    def run(self) -> list[Partition]:
        done: list[Partition] = []
        size = _WINDOW
        while self._waiting:
            head = self._waiting[:size]
            partitions = self._plan(head)
            if len(self._waiting) > size:
                partitions = self._settled(partitions, head[-_LOOKAHEAD])
            done += partitions
            self._stored.update(buffer for each in partitions for buffer in each.outputs)
            self._waiting[:size] = self._unfinished(head)
            size = _WINDOW if partitions else 2 * size
        return done

    def _unindexable(self) -> Iterable[Buffer]:
        views = (view for operation in self._order for view in operation.operands)
        return (view.buffer for view in views if view.buffer.producer and not view.is_fusible)

    def _around_updates(self, graph: Graph) -> Iterable[Buffer]:
        """Each update, and what reads the old values but might be fused into a later operation.

        It may be fused into the update itself if it reads the view that is written, since the
        planner then sees that the two are one tensor.
        """
        outputs, latest = set(graph.outputs), dict(self._order)
        for operation in reversed(self._order):
            unstored = (b for b in operation.buffers if not (b.overwrites or b in outputs))
            readers = (each for buffer in unstored for each in self._readers.get(buffer, ()))
            latest[operation] = max(map(latest.__getitem__, readers), default=latest[operation])
        for update, at in self._order.items():
            if target := update.target:
                yield from update.buffers
                for reader in self._readers[target.buffer]:
                    views = {view for view in reader.operands if view.buffer is target.buffer}
                    if latest[reader] >= at + (views == {target}):
                        yield from reader.buffers

    def _undeferred(self) -> list[Operation]:
        """Constants, and index arithmetic and masks on inputs, wait for a window that reads them.

        So each layer may compute them again, where the first window would have had to store them.
        """
        sizes: dict[Operation, int] = {}
        for operation in self._order:
            producers = {view.buffer.producer for view in operation.operands}
            below = (sizes.get(each, _MOST_DEFERRED) for each in producers if each in self._order)
            size, buffers = 1 + sum(below), operation.buffers
            is_cheap = not operation.operands or not any(each.dtype.is_float for each in buffers)
            is_free = operation.traits.is_repeatable and self._required.isdisjoint(buffers)
            if is_cheap and is_free and size <= _MOST_DEFERRED:
                sizes[operation] = size
        return [operation for operation in self._order if operation not in sizes]

    def _plan(self, head: Sequence[Operation]) -> list[Partition]:
        window = cone(head, self._stored, self._order)
        inside = set(window)
        outputs = [
            buffer
            for operation in head
            for buffer in operation.buffers
            if buffer not in self._stored
            if buffer in self._required or not inside.issuperset(self._pending_readers(buffer))
        ]
        fusion = self._query.ask(window, outputs, self._context)
        return cluster(window, fusion, self._stored)

    def _pending_readers(self, buffer: Buffer) -> list[Operation]:
        return [each for each in self._readers.get(buffer, ()) if each not in self._finished]

    def _settled(self, partitions: list[Partition], horizon: Operation) -> list[Partition]:
        """The first few, none of which reaches `horizon`.

        The last is chosen by its content, so that the windows of equal layers start alike.
        """
        count = 0
        while count < len(partitions):
            if self._order[partitions[count].operations[-1]] >= self._order[horizon]:
                break
            count += 1
        ends = range(count, count // 2, -1)
        return partitions[: min(ends, key=lambda end: _digest(partitions[end - 1]), default=0)]

    def _unfinished(self, head: Sequence[Operation]) -> list[Operation]:
        for operation in reversed(head):
            missing = (buffer for buffer in operation.buffers if buffer not in self._stored)
            if not any(each in self._required or self._pending_readers(each) for each in missing):
                self._finished.add(operation)
        return [operation for operation in head if operation not in self._finished]


def _digest(partition: Partition) -> int:
    parts = [(each.op, [view.shape for view in each.operands]) for each in partition.operations]
    return zlib.crc32(repr(parts).encode())


def _batched(partitions: Iterable[Partition], order: Order) -> list[Partition]:
    """Neighbours with no product are built as one program, whose kernels may share a launch."""
    done: list[Partition] = []
    for partition in partitions:
        both = Partition.of([*done[-1:], partition], order)
        is_small = len(both.operations) <= _MOST_BATCHED
        if done and is_small and not both.has_product and both.is_one_program:
            done[-1] = both
        else:
            done.append(partition)
    return done
