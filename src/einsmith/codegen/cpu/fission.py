"""Loop fission: each link of a chain of costly functions gets a loop of its own.

for I: y = log(exp(x))   ->   for I: t[I] = exp(x);  for I: y = log(t[I])

A processor overlaps the iterations of a short loop, and waits out the latency of a long one.
"""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.codegen.cpu.loops import Fetch, Node, Put, arrays_read, transform
from einsmith.codegen.cpu.rolling import around, extent_of, rolled
from einsmith.codegen.cpu.storage import ArrayStorage
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, as_expr
from einsmith.ir.operations import COSTLY
from einsmith.ir.walk import walk

_LEAST_VECTORS, _MOST_VECTORS = 4, 256
"""In a loop: enough to overlap, and few enough to stay in the nearest cache."""
_ENOUGH_VECTORS = 16


def is_costly(node: Expr) -> bool:
    return isinstance(node, Apply) and node.name.removeprefix("approx_") in COSTLY - {"div"}


def _is_rounded_quotient(node: Expr) -> bool:
    """As a quantisation has. It takes few instructions, but as long as a costly function."""
    match node:
        case Apply("round", (Apply("div"),)):
            return True
    return False


def weight(put: Put) -> int:
    """Roughly the instructions that one vector of `put` takes."""
    visited = walk(put.value, stop=lambda node: node.is_index)
    costs = (16 if is_costly(n) else 1 for n in visited if n.children and not n.is_index)
    return 1 + sum(costs)


def in_stages(put: Put, axes: list[Axis], storage: ArrayStorage) -> tuple[Node, ...]:
    """As `rolled`, for one store."""
    inner = axes[-1:]
    while len(inner) < len(axes) and _vectors(inner) < _ENOUGH_VECTORS:
        if _vectors(wider := axes[-len(inner) - 1 :]) > _MOST_VECTORS:
            break
        inner = wider
    stages = _stages(put, inner)[:-1]
    is_sized = _LEAST_VECTORS <= _vectors(inner) <= _MOST_VECTORS
    if put.slot is None or not stages or not is_sized or not put.mask.is_index:
        return rolled([put], axes)
    place: Size = 0
    for axis in inner:
        place = place * extent_of(axis) + axis
    offset = as_expr(place * put.slot.extent + put.slot)
    held: dict[Expr, Expr] = {}
    body: list[Node] = []
    for nodes in stages:
        size = _vectors(inner) * put.slot.extent
        arrays = {node: storage.local("stage", node.dtype, size) for node in nodes}
        puts = [Put(array, offset, node, put.slot, put.mask) for node, array in arrays.items()]
        body += rolled(transform(puts, held), inner)
        held |= {
            n: Fetch(array, offset, put.mask, Const(0, n.dtype)) for n, array in arrays.items()
        }
    body += rolled([replace(put, value=transform([put], held)[0].value)], inner)
    return around(axes[: -len(inner)], tuple(body))


def _vectors(axes: list[Axis]) -> int:
    return math.prod(map(extent_of, axes))


def _stages(put: Put, axes: list[Axis]) -> list[list[Expr]]:
    """The costly values that differ from vector to vector, by how many others they wait for."""
    depths: dict[Expr, int] = {}
    stages: dict[int, list[Expr]] = {}
    for node in walk(put.value, stop=lambda each: each.is_index):
        depths[node] = max((depths.get(child, 0) for child in node.children), default=0)
        varies = put.slot in node.free and not node.free.isdisjoint(axes)
        if varies and (is_costly(node) or _is_rounded_quotient(node)) and node.dtype.is_float:
            if put.array in arrays_read(node):
                return []
            depths[node] += 1
            stages.setdefault(depths[node], []).append(node)
    return [stages[depth] for depth in sorted(stages)]
