"""Constant folding of the integer tensors that are affine functions of their own indices.

    arange(n).expand(b, n)[rows, columns]   ->   columns
    (diff(arange(n)) != 1).cumsum(0)        ->   0

Models make their masks from such tensors. Only as indices do they let attention skip tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as holds

from einsmith.graph.values import Operation
from einsmith.ir.expr import Size
from einsmith.ops.array import Array, as_array, define
from einsmith.ops.builder import Builder
from einsmith.ops.registry import LibraryOperator
from einsmith.torch.compile.tensors import dim_of, dims_of

aten = torch.ops.aten

_OPAQUE = (aten.index.Tensor, aten.cumsum.default)
"""The operators whose lowerings would store what they read, or what they give."""
_SAME_ELEMENTS = frozenset({"alias", "detach", "clone", "_to_copy", "expand"})
_RESHAPES = frozenset({"unsqueeze", "squeeze", "view", "_unsafe_view"})


@dataclass(frozen=True)
class Affine:
    """An element is `start` plus each index times its step. A dimension of size 1 has step 0."""

    start: Any
    """An int, which may be symbolic."""
    steps: tuple[int, ...]

    def plus(self, other: Affine, factor: int) -> Affine:
        """They broadcast."""
        rank = max(len(self.steps), len(other.steps))
        left, right = ((0,) * (rank - len(x.steps)) + x.steps for x in (self, other))
        steps = tuple(own + step * factor for own, step in zip(left, right, strict=True))
        return Affine(self.start + other.start * factor, steps)

    def is_below(self, limit: Any, shape: Sequence[Any]) -> bool:
        """Whether every element is certain to be an index into `limit` elements."""
        last = self.start + sum(step * (n - 1) for step, n in zip(self.steps, shape, strict=True))
        return min(self.steps, default=0) >= 0 and holds(self.start >= 0) and holds(last < limit)


def _affine(b: Builder, shape: Sequence[Size], start: Size, steps: Sequence[int]) -> Array:
    def element(*at: Array) -> Array:
        return sum((index * step for index, step in zip(at, steps, strict=True)), as_array(start))

    return define(shape, element)


_AFFINE = LibraryOperator("positions", _affine)


class Positions:
    """The affine tensors of a graph: of int64, or bools that are the same throughout."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Node, Affine] = {}
        for node in graph.nodes:
            x = node.meta.get("val")
            is_exact = isinstance(x, torch.Tensor) and x.dtype in (torch.int64, torch.bool)
            if is_exact and isinstance(node.target, OpOverload) and node.target.namespace == "aten":
                self._learn(node, node.target.overloadpacket.__name__, x)

    def __contains__(self, node: Node) -> bool:
        return node in self._known

    def replace(self, node: Node, operation: Operation) -> None:
        """Has the node's operation compute its elements from their indices alone, if that helps."""
        if node.target in _OPAQUE and (found := self._known.get(node)):
            operation.op, operation.kwargs = _AFFINE, {}
            operation.args = dims_of(_shape(node)), dim_of(found.start), found.steps

    def _learn(self, node: Node, name: str, x: Any) -> None:
        found = self._derive(node, name, x.shape)
        if found is None:
            return
        pairs = zip(Affine(0, (0,) * x.ndim).plus(found, 1).steps, x.shape, strict=True)
        found = Affine(found.start, tuple(0 if holds(n == 1) else step for step, n in pairs))
        is_flag = isinstance(found.start, int) and found.start in (0, 1) and not any(found.steps)
        is_small = all(abs(n) < 2**31 for n in (found.start, *found.steps) if isinstance(n, int))
        if is_small and (is_flag or x.dtype is torch.int64):
            self._known[node] = found

    def _of(self, argument: Any) -> Affine | None:
        value = argument.meta.get("val") if isinstance(argument, Node) else argument
        if isinstance(value, int | torch.SymInt):
            return Affine(value, ())
        return self._known.get(argument) if isinstance(argument, Node) else None

    def _derive(self, node: Node, name: str, shape: Sequence[Any]) -> Affine | None:
        args: Any = node.args
        if name == "arange":
            start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
            first = self._of(start)
            return Affine(first.start, (step,)) if first and isinstance(step, int) else None
        if name == "cat":
            return self._joined(args[0], (args[1] if len(args) > 1 else 0) % len(shape))
        x = self._of(args[0]) if args and isinstance(args[0], Node) else None
        if x is None or args[0] not in self._known:
            return None
        if name in _SAME_ELEMENTS:
            return x
        if name in _RESHAPES:
            return _reshaped(x, _shape(args[0]), shape)
        if name == "slice":
            return _sliced(x, *args[1:])
        if name == "index":
            return self._gathered(x, _shape(args[0]), args[1])
        if name == "cumsum" and not any(x.steps) and isinstance(x.start, int) and shape:
            along = args[1] % len(shape)
            return Affine(x.start, tuple(x.start * (dim == along) for dim in range(len(shape))))
        y = self._of(args[1]) if len(args) == 2 and not node.kwargs else None
        if y and name in ("add", "sub"):
            return x.plus(y, 1 if name == "add" else -1)
        if y and name in ("eq", "ne") and not any((gap := x.plus(y, -1)).steps):
            is_known = isinstance(gap.start, int)
            return Affine(int((gap.start == 0) == (name == "eq")), ()) if is_known else None
        return None

    def _gathered(self, x: Affine, shape: Sequence[Any], indices: Sequence[Any]) -> Affine | None:
        total = Affine(x.start, ())
        if len(indices) != len(shape):
            return None
        for index, step, size in zip(indices, x.steps, shape, strict=True):
            found = self._known.get(index)
            if not found or index.meta["val"].dtype is torch.bool:
                return None
            if not found.is_below(size, _shape(index)):
                return None
            total = total.plus(found, step)
        return total

    def _joined(self, parts: Sequence[Node], dim: int) -> Affine | None:
        """Where each part goes on as the one before it ends."""
        if not all(part in self._known and len(_shape(part)) > dim for part in parts):
            return None
        found = [self._known[part] for part in parts]
        steps, reached = max(found, key=lambda x: abs(x.steps[dim])).steps, found[0].start
        for part, x in zip(parts, found, strict=True):
            size = _shape(part)[dim]
            own = (*steps[:dim], 0, *steps[dim + 1 :]) if holds(size == 1) else steps
            if x.steps != own or not holds(x.start == reached):
                return None
            reached = reached + size * steps[dim]
        return Affine(found[0].start, steps)


def _shape(node: Node) -> Any:
    return node.meta["val"].shape


def _reshaped(x: Affine, old: Sequence[Any], new: Sequence[Any]) -> Affine | None:
    """Only dimensions of size 1 may come and go."""
    kept = [(dim_of(n), step) for n, step in zip(old, x.steps, strict=True) if dim_of(n) != 1]
    if [n for n, _ in kept] != [n for n in dims_of(new) if n != 1]:
        return None
    steps = (step for _, step in kept)
    return Affine(x.start, tuple(0 if n == 1 else next(steps) for n in dims_of(new)))


def _sliced(
    x: Affine, dim: int = 0, start: Any = None, _: Any = None, by: Any = 1
) -> Affine | None:
    start, dim = start or 0, dim % len(x.steps)
    if not isinstance(start, int) or not isinstance(by, int) or start < 0:
        return None
    steps = (*x.steps[:dim], x.steps[dim] * by, *x.steps[dim + 1 :])
    return Affine(x.start + start * x.steps[dim], steps)
