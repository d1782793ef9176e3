"""The traced functions that FlexAttention applies to each score, as expressions of its position.

Such a graph works on tensors of rank 0, and indexes the tensors that it captures.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from einsmith.graph.values import mapped
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Expr, Size
from einsmith.ir.walk import hint
from einsmith.ops import views
from einsmith.ops.array import Array, Declined, Scalar, as_array, axes_of, call, require
from einsmith.ops.builder import Builder
from einsmith.ops.lowerings.gathers import wrapped
from einsmith.ops.score_gradients import ScoreRead, over_axes
from einsmith.torch.aten.table import table

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16)
_SCATTER = "flex_lib.zeros_and_scatter.default"
_ON_SIZES: set[Any] = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod}
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (*_ON_SIZES, operator.truediv, operator.pow, operator.neg)},
    torch.sym_float: lambda x: x * 1.0,
    torch.sym_max: partial(call, "max"),
    torch.sym_min: partial(call, "min"),
}
"""Python's arithmetic on the sizes that a function captures, where those vary."""
_IDENTITIES = (aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
_VIEWS: dict[Any, Callable[..., Any]] = {
    operator.getitem: operator.getitem,
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.select.int: lambda x, dim, at: views.select(x, dim, _from_front(at, x.shape[dim])),
    aten.unsqueeze.default: views.unsqueeze,
    aten.permute.default: views.permute,
    aten.transpose.int: views.transpose,
    aten.view.default: views.reshape,
    aten._unsafe_view.default: views.reshape,
}


@dataclass(frozen=True)
class _Earlier:
    """The value of an argument or of a step, which are numbered together."""

    position: int


@dataclass(frozen=True)
class _Sparse:
    """The gradient of a captured tensor from one score: some elements, and what each gets."""

    terms: list[tuple[list[Array], Array]]


@dataclass(frozen=True)
class PointGraph:
    """It has no trace of its nodes' names, so that equal layers share their programs."""

    steps: tuple[tuple[Any, Any, Any], ...]
    results: Any

    @staticmethod
    def of(module: GraphModule) -> PointGraph:
        arguments = module.graph.find_nodes(op="placeholder")
        known: dict[Node, Any] = {node: _Earlier(at) for at, node in enumerate(arguments)}
        steps = []
        for node in module.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                steps.append(_step(module, node, known.__getitem__))
                known[node] = _Earlier(len(known))
        results = map_arg(module.graph.output_node().args[0], known.__getitem__)
        return PointGraph(tuple(steps), results if isinstance(results, list | tuple) else [results])

    def __call__(self, b: Builder, *arguments: Any) -> list[Any]:
        values, count = list(arguments), len(b.statements)

        def value(leaf: Any) -> Any:
            return values[leaf.position] if isinstance(leaf, _Earlier) else leaf

        for target, *operands in self.steps:
            values.append(_call(b, target, *mapped(operands, value)))
            require(len(b.statements) == count, f"{target} cannot be worked out score by score")
            is_pinned = any(isinstance(each, Scalar) and each.is_pinned for each in values)
            require(not is_pinned, f"{target} needs a number that follows from sizes")
        return [*map(value, self.results)]


def _step(module: GraphModule, node: Node, known: Callable[[Node], Any]) -> tuple[Any, Any, Any]:
    """A traced score has the queries' type, and a real one float32: so nothing is narrowed."""
    if node.op == "get_attr":
        x = operator.attrgetter(str(node.target))(module)
        is_number = isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor) and not x.ndim
        require(is_number, "its function makes a constant tensor: capture one instead")
        with _disable_current_modes():
            return aten.scalar_tensor.default, (x.item(),), {"dtype": x.dtype}
    target, args, kwargs = node.target, map_arg(node.args, known), map_arg(node.kwargs, known)
    if target is torch.ops.prims.convert_element_type.default:
        target, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
    args, kwargs = mapped((args, kwargs), lambda x: torch.float32 if x in _NARROW else x)
    return target, args, kwargs


def _from_front(index: Size, size: Size) -> Size:
    return index + size if hint(index) < 0 else index


def _call(b: Builder, target: Any, args: Sequence[Any], kwargs: Any) -> Any:
    if str(target) == _SCATTER or any(isinstance(each, _Sparse) for each in args):
        return _sparse(target, args, kwargs)
    if target in _IDENTITIES:
        return args[0]
    if target in _VIEWS:
        return _VIEWS[target](*args)
    if target in _ON_SIZES and all(isinstance(each, int | Expr) for each in args):
        return target(*args)
    if target in _ON_NUMBERS:
        return Scalar(_ON_NUMBERS[target](*map(as_array, args)).at(()), math.nan)
    if target is aten.index.Tensor and (args[0].tensor is None or len(args[1]) < args[0].ndim):
        return _indexed(*args)  # the lowering would store it first
    entry = table().get(target)
    require(entry is not None and not entry.is_procedure, f"its function calls {target}")
    assert entry is not None
    require(torch.Tag.nondeterministic_seeded not in target.tags, "its function is random")
    return entry.lower(b, args, kwargs)


def _indexed(x: Array, selection: Sequence[Array | None]) -> Array:
    given = {d: wrapped(at, x.shape[d]) for d, at in enumerate(selection) if at is not None}
    require(not any(at.ndim for at in given.values()), "its function indexes with a vector")

    def source(*at: Size) -> list[Size]:
        rest = iter(at)
        return [given[d].at(()).expr if d in given else next(rest) for d in range(x.ndim)]

    return x.view([size for d, size in enumerate(x.shape) if d not in given], source)


def _sparse(target: Any, args: Sequence[Any], kwargs: Any) -> _Sparse:
    if target is aten.add.Tensor and all(isinstance(x, _Sparse) for x in args) and not kwargs:
        return _Sparse(args[0].terms + args[1].terms)
    if target in (*_IDENTITIES, aten._to_copy.default, aten.clone.default):
        return _Sparse(args[0].terms)
    if str(target) != _SCATTER:
        raise Declined(f"the gradient of a captured tensor passes through {target}")
    shape, indices, inner = args
    outer = [wrapped(as_array(at), size) for at, size in zip(indices, shape, strict=False)]
    terms = inner.terms if isinstance(inner, _Sparse) else [([], inner)]
    return _Sparse([([*outer, *own], value) for own, value in terms])


class ScorePoint:
    """One of the scores of a shape, whose position is symbolic."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self._axes = axes_of(shape, "P")
        self.position = [as_array(axis).to(INT64) for axis in self._axes]

    def of(self, x: Array) -> Array:
        return x[self.position]

    def spread(self, x: Any) -> Array:
        """A value at this point, as an array with an element for every point."""
        require(not isinstance(x, _Sparse) and not as_array(x).ndim, "its function gives a vector")
        return over_axes(self._axes, as_array(x).at(()).expr)

    def reads(self, gradient: Array | _Sparse) -> list[ScoreRead]:
        terms = gradient.terms if isinstance(gradient, _Sparse) else [([], gradient)]
        return [([*map(self.spread, indices)], self.spread(value)) for indices, value in terms]
