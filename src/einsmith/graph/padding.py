"""Pads the rows of large matrices whose width is odd, so that a GPU's products can take them.

TMA and vector loads need each row to start at a multiple of 16 bytes, which logits for 50,257 words
do not. A graph's own matrix is simply laid out so. One that it is given, and that several products
read, is copied once for all of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from einsmith.graph.clusters import Partition
from einsmith.graph.graph import Graph
from einsmith.graph.subgraphs import Layouts
from einsmith.graph.values import Buffer, Operation, View, mapped
from einsmith.ops.registry import lookup

_ALIGNED, _PADDED = 16, 128
_LEAST_WIDTH, _LEAST_BYTES = 512, 4 << 20


def copy_shared_operands(graph: Graph) -> dict[Operation, Operation]:
    """Adds the copies, and gives each with the first product that reads it."""
    readers: dict[View, list[Operation]] = {}
    for product in (each for each in graph.operations if each.traits.is_product):
        for rows in dict.fromkeys(filter(None, map(_odd_rows, product.operands))):
            readers.setdefault(rows, []).append(product)
    copies = {}
    for rows, products in readers.items():
        buffer = rows.buffer
        is_own = buffer.producer in graph.operations and buffer not in graph.outputs
        if len(products) > 1 and not (is_own and rows.dimensions is not None):
            copies[_copy(graph, rows, products)] = products[0]
    return copies


def _copy(graph: Graph, rows: View, products: Sequence[Operation]) -> Operation:
    copy = Operation(lookup("clone"), (rows,), {}, is_stored=True)
    copy.results = [result := Buffer(rows.buffer.dtype, rows.shape, rows.strides, copy)]
    graph.operations.insert(graph.operations.index(products[0]), copy)

    def moved(leaf: object) -> object:
        if isinstance(leaf, View) and _odd_rows(leaf) == rows:
            return replace(leaf, buffer=result, offset=0)
        return leaf

    for product in products:
        product.args, product.kwargs = mapped((product.args, product.kwargs), moved)
    return copy


def padded_layouts(free: Iterable[Buffer], partitions: Sequence[Partition]) -> Layouts:
    """For those of the `free` buffers that a product reads or writes."""
    products = [each for each in partitions if each.has_product]
    touched = {view.buffer for each in products for view in each.loads}
    touched.update(buffer for each in products for buffer in each.outputs)
    layouts = {}
    for buffer in touched.intersection(free):
        if _odd_rows(buffer.whole) == buffer.whole:
            width = buffer.shape[1]
            layouts[buffer] = width + -width % (_PADDED // buffer.dtype.itemsize), 1
    return layouts


def _odd_rows(view: View) -> View | None:
    """The matrix or its transpose, whichever is row-major, if its rows are worth padding."""
    if len(view.shape) != 2 or not all(isinstance(size, int) for size in view.sizes):
        return None
    rows = view if view.strides[1] == 1 else view.permuted([1, 0])
    (height, width), itemsize = rows.shape, view.buffer.dtype.itemsize
    is_large = width >= _LEAST_WIDTH and height * width * itemsize >= _LEAST_BYTES
    is_odd = rows.strides == (width, 1) and width * itemsize % _ALIGNED
    return rows if is_large and is_odd else None
