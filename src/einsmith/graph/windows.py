"""Cuts a long graph into overlapping windows, which the planner can take apart and at once.

Planning a graph whole would plan each of its layers anew. A window ends where its content says, so
equal layers give equal windows, which are planned once.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from einsmith.graph.graph import Order, cone
from einsmith.graph.sizes import Values, value_at, volume
from einsmith.graph.values import Buffer, Operation

_SHORTEST, _LONGEST = 32, 72
_MARGIN = 14
"""The operations on either side that are planned too, so that the core's have their neighbours."""
_MOST_DEFERRED = 48
_LARGER = 8
"""No window ends across a value that is this many times as large as it need be, as scores are."""


@dataclass(frozen=True)
class GraphWindow:
    operations: list[Operation]
    outputs: list[Buffer]
    core: set[Operation]
    """Those for which this window's plan counts."""


def windows(
    order: Order,
    readers: Mapping[Buffer, Sequence[Operation]],
    required: Collection[Buffer],
    hints: Values,
) -> Iterator[GraphWindow]:
    """`required` are the buffers that must be stored."""
    deferred = _deferred(order, required)
    line = [operation for operation in order if operation not in deferred]
    for segment in _segments(line, order, readers, required):
        yield from _windows(segment, order, readers, required, deferred, hints)


def _segments(
    line: list[Operation],
    order: Order,
    readers: Mapping[Buffer, Sequence[Operation]],
    required: Collection[Buffer],
) -> Iterator[list[Operation]]:
    """Cuts after updates that leave nothing to fuse but scalars, as after each parameter's."""
    start = reach = 0
    for stop, (operation, following) in enumerate(pairwise(line), 1):
        fusible = (each for each in operation.buffers if each.shape and each not in required)
        reach = max(reach, 0, *(order[op] for each in fusible for op in readers.get(each, ())))
        if operation.target and not following.target and reach <= order[operation]:
            yield line[start:stop]
            start = stop
    yield line[start:]


def _windows(
    line: list[Operation],
    order: Order,
    readers: Mapping[Buffer, Sequence[Operation]],
    required: Collection[Buffer],
    deferred: Collection[Operation],
    hints: Values,
) -> Iterator[GraphWindow]:
    digests, start = [*map(_digest, line)], 0
    crossing = _largest_crossing(line, required, hints)
    while start < len(line):
        stop = len(line)
        if stop - start > _LONGEST + _MARGIN:
            stops = range(start + _LONGEST, start + _SHORTEST, -1)
            most = _LARGER * max(min(crossing[at] for at in stops), 1)
            stop = min(stops, key=lambda at: (crossing[at] > most, digests[at - 2 : at]))
        own = line[max(start - _MARGIN, 0) : stop + _MARGIN]
        pulled = set(cone(own, order, lambda buffer: buffer.producer not in deferred))
        outputs = [
            buffer
            for operation in own
            for buffer in operation.buffers
            if buffer in required or not pulled.issuperset(readers.get(buffer, ()))
        ]
        core = {*line[start:stop], *pulled.difference(own)}
        yield GraphWindow(sorted(pulled, key=order.__getitem__), outputs, core)
        start = stop


def _largest_crossing(
    line: Sequence[Operation], required: Collection[Buffer], hints: Values
) -> list[int]:
    """Before each operation, the size of the largest result that a cut there might get stored."""
    places, largest = {operation: at for at, operation in enumerate(line)}, [0] * len(line)
    for at, operation in enumerate(line):
        for buffer in {view.buffer for view in operation.operands}:
            if buffer.producer in places and buffer not in required:
                span = slice(max(places[buffer.producer] + 1, at - _LONGEST), at + 1)
                size = value_at(volume(buffer.shape), hints)
                largest[span] = [max(size, each) for each in largest[span]]
    return largest


def _deferred(order: Order, required: Collection[Buffer]) -> Collection[Operation]:
    """Constants, and index arithmetic and masks on inputs, are in each window that reads them.

    So each layer may compute them again, where the first window would have had to store them.
    """
    sizes: dict[Operation, int] = {}
    for operation in order:
        producers = {view.buffer.producer for view in operation.operands}
        below = (sizes.get(each, _MOST_DEFERRED) for each in producers if each and each in order)
        size, buffers = 1 + sum(below), operation.buffers
        is_cheap = not operation.operands or not any(each.dtype.is_float for each in buffers)
        is_free = operation.traits.is_repeatable and not any(each in required for each in buffers)
        if is_cheap and is_free and size <= _MOST_DEFERRED:
            sizes[operation] = size
    return sizes


def _digest(operation: Operation) -> int:
    return zlib.crc32(repr((operation.op, [view.shape for view in operation.operands])).encode())
