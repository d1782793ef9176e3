"""The values of a graph. Every tensor is a view of a buffer, so a view operator costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from einsmith.graph.reshapes import Run, runs_behind
from einsmith.graph.sizes import (
    Dim,
    Formula,
    Values,
    is_symbolic,
    overlaps_itself,
    symbols_in,
    value_at,
    volume,
)
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.dtypes import DType
from einsmith.ops.operator import Operator
from einsmith.runtime.layout import ALIGNMENT


@dataclass(eq=False)
class Buffer:
    """A graph's input or constant, or an operator's result. Its values never change."""

    dtype: DType
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    """As the front end has them. Views are described by these, whatever layout is chosen."""
    producer: Operation | None = None
    alignment: int = ALIGNMENT
    is_passed: bool = False
    """Whether it is on the host beside a GPU's buffers, so that an element is a parameter."""
    overwrites: Buffer | None = None
    """After an update, the input's earlier values, whose memory this takes."""
    constant: type[ConstantTensor] | None = None
    """What kernels see it as, if they may count on its being packed once: see `packing.py`."""

    @cached_property
    def memory(self) -> Buffer:
        """The first buffer that lay where this does."""
        return self.overwrites.memory if self.overwrites else self

    @property
    def whole(self) -> View:
        return View(self, self.shape, self.strides, 0)

    def is_packed(self, values: Values) -> bool:
        """Whether at these sizes its elements fill its memory, in whatever order."""
        shape = tuple(value_at(size, values) for size in self.shape)
        strides = tuple(value_at(step, values) for step in self.strides)
        return 0 in shape or View(self, shape, strides, 0).order is not None


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim
    """In elements from the buffer's first."""

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return (*self.shape, *self.strides, self.offset)

    @property
    def dimensions(self) -> list[int | None] | None:
        """The buffer's dimension behind each of ours, where we only permute and broadcast it."""
        buffer = self.buffer
        pairs = enumerate(zip(buffer.shape, buffer.strides, strict=True))
        unused = {pair: dim for dim, pair in pairs if pair[0] != 1}
        found: list[int | None] = []
        for size, step in zip(self.shape, self.strides, strict=True):
            if size != 1 and step != 0 and (size, step) not in unused:
                return None
            found.append(unused.pop((size, step), None))
        return None if unused or self.offset != 0 else found

    @property
    def is_fusible(self) -> bool:
        """Whether its elements can be named by the buffer's indices, and so need no memory."""
        if self.buffer.overwrites:
            return False
        if self.dimensions is not None:
            return True
        sizes = (*self.sizes, *self.buffer.whole.sizes)
        if 0 in (*self.shape, *self.buffer.shape):
            return False
        return not symbols_in(sizes) or self.runs is not None

    @property
    def runs(self) -> list[Run] | None:
        """How it reads a buffer of run-time sizes, where it reshapes only the fixed ones."""
        ours, theirs = ([*zip(x.shape, x.strides, strict=True)] for x in (self, self.buffer.whole))
        return runs_behind(ours, self.offset, theirs) if symbols_in(self.buffer.shape) else None

    @property
    def order(self) -> list[int] | None:
        """Its dimensions from the outermost in, where they leave no gaps and do not overlap."""
        order = [dim for dim, size in enumerate(self.shape) if size == 1]
        dims = {step: dim for dim, step in enumerate(self.strides) if dim not in order}
        reach: Dim = 1
        while reach in dims:
            order.append(dims.pop(reach))
            reach = volume([reach, self.shape[order[-1]]])
        return order[::-1] if len(order) == len(self.shape) else None

    def may_overlap(self, values: Values) -> bool:
        """Whether at these sizes two of its elements may lie at one address."""
        shape, strides = ([value_at(n, values) for n in s] for s in (self.shape, self.strides))
        return overlaps_itself(shape, strides)

    def permuted(self, order: list[int]) -> View:
        shape, strides = (tuple(each[dim] for dim in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: tuple[Dim, ...]) -> View:
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: tuple[Dim, ...]) -> View | None:
        """None where that would take a copy."""
        runs: list[tuple[Dim, Dim]] = []
        for size, step in zip(self.shape, self.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == volume([size, step]):
                runs[-1] = volume([runs[-1][0], size]), step
            elif size != 1:
                runs.append((size, step))
        strides: list[Dim] = []
        taken: Dim = 1
        for size in reversed(shape):
            strides.append(volume([runs[-1][1], taken]) if runs else 1)
            taken = volume([taken, size])
            if runs and taken == runs[-1][0]:
                runs.pop()
                taken = 1
        fits = not runs and taken == 1
        return replace(self, shape=shape, strides=tuple(reversed(strides))) if fits else None


@dataclass(frozen=True)
class Traits:
    """What an operator's statements show of it."""

    is_product: bool = False
    is_repeatable: bool = True
    """Whether each reader may compute it again: it neither reduces, scatters nor is random."""
    is_random: bool = False


@dataclass(eq=False)
class Operation:
    """A call of an operator. Its arguments hold views, sizes, formulas and constants."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Buffer | None] = field(default_factory=list)
    """None for one that nothing reads."""
    traits: Traits = Traits()
    rounds: bool = False
    """Whether a narrow float that it gives is rounded for the readers that it is fused into."""
    is_stored: bool = False
    """Whether its results must reach memory, whatever the planner would choose."""

    @property
    def target(self) -> View | None:
        """For an update, its first argument: the part of an input that takes its result."""
        return self.args[0] if self.buffers[0].overwrites else None

    def update_in_place(self) -> None:
        """Makes it an update, whose result is the whole input as it is afterwards."""
        before = self.args[0].buffer
        self.results = [replace(before, producer=self, overwrites=before)]

    @property
    def operands(self) -> list[View]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, View)]

    @property
    def buffers(self) -> list[Buffer]:
        return [result for result in self.results if result is not None]

    @property
    def symbols(self) -> set[Any]:
        """The run-time sizes that its operands, results and numbers depend on."""
        sizes: list[Dim] = [size for buffer in self.buffers for size in buffer.whole.sizes]
        for leaf in leaves((self.args, self.kwargs)):
            if isinstance(leaf, View):
                sizes += [*leaf.sizes, *leaf.buffer.whole.sizes]
            elif isinstance(leaf, Formula):
                sizes.append(leaf.expr)
            elif is_symbolic(leaf):
                sizes.append(leaf)
        return symbols_in(sizes)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(item, change) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [mapped(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)
