"""Pads the rows of large matrices whose width is odd, so that a GPU's products can take them.

TMA and vector loads need each row to start at a multiple of 16 bytes, which logits for 50,257 words
do not. A matrix that several products read is copied once for all of them, inside the kernel that
computes it, if there is one. Any other that a product reads or writes is just laid out so.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einsmith.graph.clusters import Partition
from einsmith.graph.graph import Graph
from einsmith.graph.subgraphs import Layouts
from einsmith.graph.values import Buffer, Operation, View, mapped
from einsmith.ops.registry import lookup

_ALIGNED, _PADDED = 16, 128
_LEAST_WIDTH, _LEAST_BYTES = 512, 4 << 20


def copy_shared_operands(graph: Graph) -> dict[Operation, Operation]:
    """Adds the copies, and gives each with the first operation that reads it."""
    readers: dict[View, list[Operation]] = {}
    for operation in (each for each in graph.operations if not each.target):
        for rows in dict.fromkeys(filter(None, map(_odd_rows, operation.operands))):
            readers.setdefault(rows, []).append(operation)
    copies = {}
    for rows, operations in readers.items():
        maker, products = rows.buffer.producer, sum(op.traits.is_product for op in operations)
        is_laid_out = maker in graph.operations and maker and maker.traits.is_product
        if products > 1 and not is_laid_out:
            copies[_copy(graph, rows, operations)] = operations[0]
    return copies


def _copy(graph: Graph, rows: View, readers: Sequence[Operation]) -> Operation:
    """It writes the padding too: stores that are aligned but masked take three times as long."""
    (height, width), padded = rows.shape, _padded_width(rows)
    copy = Operation(lookup("constant_pad_nd"), (rows, [0, padded - width]), {}, is_stored=True)
    copy.results = [result := Buffer(rows.buffer.dtype, (height, padded), (padded, 1), copy)]
    graph.operations.insert(graph.operations.index(readers[0]), copy)
    inside = View(result, rows.shape, result.strides, 0)
    moved = {rows: inside, rows.permuted([1, 0]): inside.permuted([1, 0])}
    for reader in readers:
        reader.args, reader.kwargs = mapped(
            (reader.args, reader.kwargs),
            lambda leaf: moved.get(leaf, leaf) if isinstance(leaf, View) else leaf,
        )
    return copy


def padded_layouts(free: Iterable[Buffer], partitions: Sequence[Partition]) -> Layouts:
    """For those of the `free` buffers that a product reads or writes."""
    products = [each for each in partitions if each.has_product]
    touched = {view.buffer for each in products for view in each.loads}
    touched.update(buffer for each in products for buffer in each.outputs)
    odd = (each for each in touched.intersection(free) if _odd_rows(each.whole) == each.whole)
    return {buffer: (_padded_width(buffer.whole), 1) for buffer in odd}


def _padded_width(rows: View) -> int:
    width: int = rows.shape[1]
    return width + -width % (_PADDED // rows.buffer.dtype.itemsize)


def _odd_rows(view: View) -> View | None:
    """The matrix or its transpose, whichever is row-major, if its rows are worth padding."""
    if len(view.shape) != 2 or not all(isinstance(size, int) for size in view.sizes):
        return None
    rows = view if view.strides[1] == 1 else view.permuted([1, 0])
    (height, width), itemsize = rows.shape, view.buffer.dtype.itemsize
    is_large = width >= _LEAST_WIDTH and height * width * itemsize >= _LEAST_BYTES
    is_odd = rows.strides == (width, 1) and width * itemsize % _ALIGNED
    return rows if is_large and is_odd else None
