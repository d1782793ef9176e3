"""Evaluating expressions over a box of points, for the reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Apply, Axis, Const, Expr, Param, Read, Sym
from einsmith.ir.walk import walk
from einsmith.reference.accuracy import Bounded, bounded_operation
from einsmith.reference.pointwise import Array, held_as, operate

_MAX_ARRAY = 2**20
_MAX_LIVE = 2**24
"""Elements in one array, and in all that an expression's nodes hold together."""


@dataclass(frozen=True)
class SampledRegion:
    """Part of a tensor: at each of some points in the `sampled` dimensions, all of the others."""

    shape: tuple[int, ...]
    sampled: tuple[int, ...] = ()
    keys: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    """The points as sorted flat positions."""

    @property
    def whole(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in self.sampled]

    def without(self, dim: int) -> SampledRegion:
        """The same points, in the tensor that lacks one of the whole dimensions."""
        sampled = tuple(each - (each > dim) for each in self.sampled)
        return SampledRegion(self.shape[:dim] + self.shape[dim + 1 :], sampled, self.keys)

    def points(self) -> dict[int, Array]:
        sizes = [self.shape[dim] for dim in self.sampled]
        coordinates = np.unravel_index(self.keys, sizes) if sizes else ()
        return dict(zip(self.sampled, coordinates, strict=True))

    def key(self, indices: Sequence[Array] | Mapping[int, Array]) -> Array:
        key = np.zeros((), np.int64)
        for dim in self.sampled:
            key = key * self.shape[dim] + indices[dim]
        return np.asarray(key)


@dataclass(frozen=True)
class Held:
    """What is known of a tensor. The arrays have a row for each key of the region."""

    region: SampledRegion
    value: Array
    error: Array | None = None

    @staticmethod
    def of(array: Any) -> Held:
        array = np.asarray(array)
        return Held(SampledRegion(array.shape), array[None])


@dataclass(frozen=True)
class Frame:
    """A box of points. Its first dimension runs over listed points, each other over an axis."""

    listed: Mapping[Axis, Array]
    axes: tuple[Axis, ...]
    ranges: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(each.start, each.stop) for each in self.ranges)

    def dim(self, axis: Axis) -> int:
        return 0 if axis in self.listed else self.axes.index(axis) + 1

    def values(self, axis: Axis) -> Array:
        dim = self.dim(axis)
        span = self.ranges[dim]
        flat = np.arange(span.start, span.stop) if dim else self.listed[axis][self.slices[0]]
        return flat.reshape([-1 if each == dim else 1 for each in range(len(self.ranges))])

    def pieces(self, roots: Sequence[Expr], kept: int, splits_rest: bool) -> Iterator[Frame]:
        """Parts small enough for the nodes of `roots`, and for a result over `kept` dimensions."""
        nodes = [node for node in walk(*roots) if node.free]
        room = min(_MAX_ARRAY, max(_MAX_LIVE // (len(nodes) + 1), 1024))
        steps = list(self.shape)
        if 0 in steps:
            return
        groups = {frozenset(map(self.dim, node.free)) for node in nodes} | {frozenset(range(kept))}
        for group in sorted(groups, key=sorted):
            while math.prod(steps[dim] for dim in group) > room:
                dims = [dim for dim in group if steps[dim] > 1 and (splits_rest or dim < kept)]
                if not dims:
                    break
                dim = max(dims, key=lambda dim: (dim < kept, steps[dim]))
                steps[dim] = (steps[dim] + 1) // 2
        parts = [
            [span[at : at + step] for at in range(0, len(span), step)]
            for span, step in zip(self.ranges, steps, strict=True)
        ]
        for ranges in itertools.product(*parts):
            yield Frame(self.listed, self.axes, ranges)


@dataclass
class Evaluator:
    """Works out nodes over one frame, each once. Every array has the frame's rank."""

    frame: Frame
    tensors: Mapping[str, Held]
    scalars: Mapping[str, Any]
    symbols: Mapping[str, int]
    tracks: bool
    """Whether to work out errors."""
    results: dict[Expr, Bounded] = field(default_factory=dict)
    strays: dict[Expr, dict[Read, Array]] = field(default_factory=dict)
    """For a node, each read under it that counts somewhere out of bounds, and where."""

    def __call__(self, root: Expr, live: Array | None = None) -> Bounded:
        """Raises IndexError where a read that counts at a `live` point is out of bounds."""
        for node in walk(root, stop=self.results.__contains__):
            if node not in self.results:
                self.strays[node] = self._inherited(node)
                self.results[node] = self._node(node)
        for read, outside in self.strays[root].items():
            counted = outside if live is None else outside & live
            if counted.any():
                indices = [self.results[index].value for index in read.indices]
                shape = self.tensors[read.tensor.name].region.shape
                raise out_of_bounds(read.tensor.name, shape, indices, counted)
        return self.results[root]

    def _inherited(self, node: Expr) -> dict[Read, Array]:
        strays: dict[Read, Array] = {}
        for at, child in enumerate(node.children):
            for read, outside in self.strays[child].items():
                if isinstance(node, Apply) and node.name == "select" and at:
                    outside = outside & (self.results[node.args[0]].value == (at == 1))
                strays[read] = strays.get(read, False) | outside
        return strays

    def _node(self, node: Expr) -> Bounded:
        match node:
            case Axis():
                return Bounded(self.frame.values(node))
            case Read():
                return self._read(node)
            case Apply(_, args) if self.tracks and not node.is_index:
                return bounded_operation(node, [self.results[arg] for arg in args])
            case Apply(_, args):
                return Bounded(operate(node, *(self.results[arg].value for arg in args)))
            case Const(value):
                number: Any = value
            case Sym(name):
                number = self.symbols[name]
            case Param(name, dtype):
                number = np.float32(self.scalars[name]) if dtype is FLOAT32 else self.scalars[name]
            case _:
                raise NotImplementedError(type(node))
        return Bounded(np.full([1] * len(self.frame.ranges), number, held_as(node.dtype)))

    def _read(self, read: Read) -> Bounded:
        held, dtype = self.tensors[read.tensor.name], held_as(read.dtype)
        region, ones = held.region, [1] * len(self.frame.ranges)
        indices = [self.results[index] for index in read.indices]
        inside, outside = clipped([index.value for index in indices], region.shape)
        if outside is not None:
            self.strays[read][read] = outside
        if not held.value.size:
            return Bounded(np.zeros(ones, dtype))
        row = np.minimum(np.searchsorted(region.keys, region.key(inside)), len(region.keys) - 1)
        key: list[Array | int] = [row.reshape(row.shape or ones)]
        for dim in region.whole:
            index = read.indices[dim]
            alone = sum(index in other.free for other in read.indices) == 1
            run = self.frame.dim(index) if isinstance(index, Axis) and alone else 0
            key.append(run if run and inside[dim] is indices[dim].value else inside[dim])
        error = None if held.error is None else self._gather(held.error, key)
        for doubt in (index.error for index in indices):
            if doubt is not None:
                error = np.where(doubt > 0, np.inf, 0.0 if error is None else error)
        return Bounded(self._gather(held.value, key).astype(dtype, copy=False), error)

    def _gather(self, array: Array, key: list[Array | int]) -> Array:
        """An int in `key` is a dimension of the frame. It is taken as a slice, which is quick."""
        runs = {at: dim for at, dim in enumerate(key) if isinstance(dim, int)}
        others = [at for at in range(len(key)) if at not in runs]
        slices, rank = self.frame.slices, len(self.frame.ranges)
        moved = array.transpose([*others, *runs])
        result = moved[(*(key[at] for at in others), *(slices[dim] for dim in runs.values()))]
        for at, dim in enumerate(runs.values()):
            result = result.swapaxes(dim, rank + at)
        return np.asarray(result.squeeze(tuple(range(rank, result.ndim))))


def clipped(indices: Sequence[Array], shape: Sequence[int]) -> tuple[list[Array], Array | None]:
    """The indices moved into the shape, and where any was outside it."""
    inside, outside = list(indices), None
    for dim, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if index.size and (index.min() < 0 or index.max() >= size):
            inside[dim] = np.clip(index, 0, max(size - 1, 0))
            stray = (index < 0) | (index >= size)
            outside = stray if outside is None else outside | stray
    return inside, outside


def out_of_bounds(
    name: str, shape: tuple[int, ...], indices: Sequence[Array], where: Array
) -> IndexError:
    where, *arrays = np.broadcast_arrays(where, *indices)
    point = [int(array[where][0]) for array in arrays]
    return IndexError(f"`{name}` has shape {shape}, and is indexed at {point}")
