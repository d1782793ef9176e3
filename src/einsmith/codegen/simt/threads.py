"""One thread's view of tiles: register arrays, and loops over them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeAlias

from einsmith.codegen.arguments import scalar_type
from einsmith.codegen.names import bare
from einsmith.codegen.resources import ResourceError
from einsmith.codegen.simt.dialect import (
    INDENT,
    BufferParameter,
    Dialect,
    ScalarParameter,
    register_type,
)
from einsmith.codegen.simt.layout import Layout, Spread, sorted_dims
from einsmith.codegen.simt.narrowing import narrowed
from einsmith.codegen.simt.runs import is_shared_by_run
from einsmith.codegen.simt.scalars import ScalarPrinter, held_type
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.source import Argument
from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, apply, cast, const
from einsmith.ir.dtypes import BOOL, INT32, DType
from einsmith.ir.expr import Apply, Axis, Expr, Param, Size, Sym, Tensor, as_expr
from einsmith.ir.operations import COSTLY
from einsmith.ir.walk import find, hint, substitute, walk
from einsmith.lower.peeling import comparisons
from einsmith.lower.tile import Kernel, Load, PrivateTensor, Store, Tile, TileDim, dims_of, steps

At: TypeAlias = Mapping[TileDim, Size]
"""One of a thread's elements, as its register index along each dim."""

_MOST_VALUES = 1024
"""The most values of one tile in a thread. With more, compilers take too long."""
_MOST_WRITTEN_OUT = 6000
"""The lines that one loop may become."""


@dataclass(frozen=True, eq=False)
class LocalAxis(Axis):
    """A loop counter of the emitter's, which never equals an axis of the kernel."""

    extent: int


@dataclass(frozen=True, eq=False)
class Cell(Expr):
    """A variable, or with an index an element of a thread's array."""

    name: str
    dtype: DType
    index: tuple[Expr, ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.index

    def rebuilt(self, children: tuple[Expr, ...]) -> Expr:
        return Cell(self.name, self.dtype, children)


@dataclass(frozen=True)
class Registers:
    """The registers that hold one thread's part of a tile."""

    name: str
    dtype: DType
    counts: tuple[tuple[TileDim, int], ...]
    shared: Mapping[TileDim, int] = field(default_factory=dict)
    """Along some dims, how many neighbouring elements have one register."""
    row: Size | None = None
    """Which of an array's tiles it is, if that has several."""

    @property
    def size(self) -> int:
        return math.prod(count for _, count in self.counts)

    def flat(self, index: Size) -> Cell:
        if self.row is not None:
            return Cell(self.name, self.dtype, (as_expr(self.row * self.size + index),))
        return Cell(self.name, self.dtype, (as_expr(index),) * (self.size > 1))

    def __getitem__(self, at: At) -> Cell:
        index: Size = 0
        for dim, count in self.counts:
            index = index * count + at[dim] // self.shared.get(dim, 1)
        return self.flat(index)


def _span(tensor: Tensor) -> int:
    return hint(tensor.shape[0] * tensor.strides[0])


class Threads(ScalarPrinter):
    """Prints the code of one thread in a block of `count`."""

    def __init__(self, kernel: Kernel, device: Device, dialect: Dialect) -> None:
        super().__init__(dialect, self._leaf)
        self.kernel, self.device = kernel, device
        self.count = SimtSchedule.of(kernel.schedule).warps * device.warp
        self.thread = LocalAxis("thread", self.count)
        self.parameters: dict[Argument, BufferParameter | ScalarParameter] = {}
        self.shared: dict[tuple[str, DType], BufferParameter] = {}
        self._held: list[dict[tuple[Expr, tuple[Spread, ...]], Registers]] = [{}]
        """For each open scope, the registers of its variables and fetched loads."""
        self._hoisted: set[Expr] = set()
        self._depth = 0
        self._indexing: set[Axis] = set()
        """The counters of open loops that index registers."""
        written = kernel.written
        racing = {s.tensor for s in steps(kernel.body) if isinstance(s, Store) and s.shared}
        self._private: dict[Tensor, str] = {}
        for tensor in (tensor for tensor in kernel.tensors if tensor not in kernel.local):
            name = self.names.fresh(tensor.name)
            self.parameters[tensor] = BufferParameter(
                name, tensor.dtype, written=tensor in written, atomic=tensor in racing
            )

    @property
    def local_bytes(self) -> int:
        """The shared memory that the kernel's local tensors take."""
        own = (each for each in self.kernel.local if not isinstance(each, PrivateTensor))
        return sum(_span(each) * each.dtype.itemsize for each in own)

    def private(self, tensor: Tensor, indices: Sequence[Expr], layout: Layout) -> Registers:
        """The tile of a `PrivateTensor` at `indices`. Its first use declares the whole array."""
        counts = tuple((d, layout[d].count) for d in indices if isinstance(d, TileDim))
        row = None if isinstance(indices[0], TileDim) else indices[0]
        if tensor not in self._private:
            name = self._private[tensor] = self.names.fresh(tensor.name)
            size = math.prod(count for _, count in counts) * (hint(tensor.shape[0]) if row else 1)
            self.lines.insert(0, INDENT + self.dialect.array(name, tensor.dtype, size))
        return Registers(self._private[tensor], tensor.dtype, counts, row=row)

    def buffer(self, tensor: Tensor) -> BufferParameter:
        if tensor in self.kernel.local:
            return self.scratch(tensor.name, tensor.dtype, _span(tensor))
        found = self.parameters[tensor]
        assert isinstance(found, BufferParameter)
        return found

    def scratch(
        self, title: str, dtype: DType, size: int, is_panel: bool = False
    ) -> BufferParameter:
        """A buffer in shared memory, reused by every request with this title and type."""
        known = self.shared.get((title, dtype))
        name = known.name if known else self.names.fresh(title)
        size = max(size, known.size if known else 0)
        made = BufferParameter(name, dtype, "shared", written=True, size=size, is_panel=is_panel)
        self.shared[title, dtype] = made
        return made

    def _leaf(self, node: Expr) -> str:
        match node:
            case Cell(name, _, (index,)):
                self._indexing |= index.free
                return f"{name}[{bare(self.value(index, INT32))}]"
            case Cell(name):
                return name
            case Sym() | Param():
                name = self.names.of(node, node.name)
                self.parameters[node] = ScalarParameter(name, scalar_type(node))
                return self.cast(name, INT32, BOOL) if node.dtype is BOOL else name
        assert isinstance(node, Axis) and not isinstance(node, TileDim), node
        return self.names.of((node.name,) if isinstance(node, LocalAxis) else node, node.name)

    def text(self, expr: Size) -> str:
        return self.texts(as_expr(expr))[0]

    # Control

    @contextmanager
    def scope(self, heading: str = "") -> Iterator[None]:
        self._held.append({})
        with self.block(heading):
            yield
        self._held.pop()

    @contextmanager
    def when(self, condition: Expr, always: bool = False) -> Iterator[None]:
        """Opens an `if`. With `always`, a condition that is known to hold still opens a scope."""
        with ExitStack() as stack:
            if condition is not TRUE:
                stack.enter_context(self.scope(f"if ({bare(self.text(condition))})"))
            elif always:
                stack.enter_context(self.scope())
            yield

    def index(self, value: Size, axis: Axis) -> str:
        """Prints a scalar in the type of `axis`. Its loads must have been fetched."""
        return self.value(self.local(as_expr(value), {}, {}), held_type(axis))

    def bind(self, axis: Axis, value: Size) -> Axis:
        self.line(self.dialect.declare(self.text(axis), held_type(axis), self.index(value, axis)))
        return axis

    @contextmanager
    def looping(
        self, axis: Axis, start: Size, stop: Size, step: int = 1, unroll: int = 1
    ) -> Iterator[None]:
        ends = self.index(start, axis), self.index(stop, axis)
        self._drop_indirect()
        if self.dialect.unroll:
            self.line(self.dialect.unroll_by(unroll))
        with self.scope(self.dialect.loop(self.text(axis), held_type(axis), *ends, step)):
            yield

    @contextmanager
    def counting(self, count: int) -> Iterator[Size]:
        """A loop that the compiler is to unroll, so that the arrays it indexes stay in
        registers."""
        if count == 1:
            yield 0
            return
        counter = LocalAxis("ijklmn"[self._depth], count)
        if self.dialect.unroll:
            self.line(self.dialect.unroll)
        start, stop = (self.dialect.literal(end, INT32) for end in (0, count))
        self._depth += 1
        first = len(self.lines)
        with self.scope(self.dialect.loop(self._leaf(counter), INT32, start, stop, 1)):
            yield counter
        self._depth -= 1
        if self.dialect.writes_out and counter in self._indexing:
            self._write_out(counter, first)
        self._indexing.discard(counter)

    @contextmanager
    def unrolled(self, count: int, most: int) -> Iterator[Size]:
        """A hot loop. Where no pragma unrolls it, up to `most` turns at a time are written out."""
        written = math.gcd(count, most) if self.dialect.writes_out else 1
        with self.counting(count // written) as outer, self.counting(written) as inner:
            self._indexing |= as_expr(inner).free
            yield outer * written + inner

    def _write_out(self, counter: LocalAxis, first: int) -> None:
        """Replaces the loop that starts at the line `first` by a block for each of its turns."""
        body = self.lines[first + 1 :]
        if counter.extent * len(body) <= _MOST_WRITTEN_OUT:
            del self.lines[first:]
            for turn in (self.dialect.literal(each, INT32) for each in range(counter.extent)):
                self.line(f"{{ {self.dialect.declare(self._leaf(counter), INT32, turn)}")
                self.lines += body

    @contextmanager
    def over(
        self, dims: Sequence[TileDim], layout: Layout, strides: Mapping[TileDim, int] | None = None
    ) -> Iterator[dict[TileDim, Size]]:
        """Loops over the thread's elements, along some dims in steps of `strides`."""
        with ExitStack() as stack:
            at = {}
            for dim in dims:
                step = (strides or {}).get(dim, 1)
                at[dim] = stack.enter_context(self.counting(layout[dim].count // step)) * step
            yield at

    def in_pieces(
        self,
        dims: Sequence[TileDim],
        layout: Layout,
        root: Expr,
        strides: Mapping[TileDim, int] | None = None,
    ) -> Iterator[dict[TileDim, Size]]:
        """As `over`, in several loops if that settles comparisons in `root` for some of them."""
        tests = comparisons(root) if self.kernel.schedule.peel else []
        cut = (each for each in dims if each in dims_of(*tests))
        dim = max(cut, key=lambda each: layout[each].count, default=None)
        if dim is None:
            with self.over(dims, layout, strides) as at:
                yield at
            return
        spread, stride = layout[dim], (strides or {}).get(dim, 1)

        def settled(turn: int) -> list[bool]:
            point = spread.point(self.thread, turn * spread.run + LocalAxis("place", spread.run))
            return [substitute(test, {dim: point}) is TRUE for test in tests if dim in test.free]

        for _, alike in groupby(range(spread.count // spread.run), key=settled):
            first, *rest = alike
            with (
                self.over([each for each in dims if each is not dim], layout, strides) as at,
                self.counting(1 + len(rest)) as turn,
                self.counting(spread.run // stride) as place,
            ):
                yield at | {dim: (first + turn) * spread.run + place * stride}

    def first_of(self, bits: int) -> Expr:
        """A condition that elects one of each set of threads whose indices differ only in
        `bits`."""
        return apply("eq", self.masked(const(bits, INT32)), const(0, INT32)) if bits else TRUE

    def masked(self, bits: Expr) -> Expr:
        return apply("and", cast(self.thread, INT32), bits)

    def owner(self, dims: Sequence[TileDim], layout: Layout) -> Expr:
        """A condition that elects one of the threads that hold copies of a tile's element."""
        return self.first_of(self.count - 1 - sum(layout[dim].bits for dim in dims))

    # Registers

    def allocate(self, hint: str, dtype: DType, counts: Mapping[TileDim, int]) -> Registers:
        made = Registers(self.names.fresh(hint), dtype, tuple(counts.items()))
        held = register_type(dtype)
        if made.size > _MOST_VALUES:
            raise ResourceError(
                f"a thread of {self.kernel.name} would hold {made.size} values of one tile;"
                " make the tile smaller or use more warps"
            )
        if made.size > 1:
            self.line(self.dialect.array(made.name, held, made.size))
        else:
            zero = self.dialect.literal(const(0, held).value, held)
            self.line(self.dialect.declare(made.name, held, zero, mutable=True))
        return made

    def spanning(
        self,
        hint: str,
        dtype: DType,
        dims: Sequence[TileDim],
        layout: Layout,
        shared: Mapping[TileDim, int] | None = None,
    ) -> Registers:
        shared = shared or {}
        counts = {dim: layout[dim].count // shared.get(dim, 1) for dim in dims}
        return replace(self.allocate(hint, dtype, counts), shared=shared)

    def shared_by_runs(self, layout: Layout, *roots: Expr) -> dict[TileDim, int]:
        """The dims along which a thread's runs have one value each, with the runs' lengths."""
        runs = ((dim, layout[dim].run) for dim in sorted_dims(*roots))
        return {d: n for d, n in runs if all(is_shared_by_run(root, d, n) for root in roots)}

    def set(self, cell: Cell, value: Expr) -> None:
        text = self.value(value)
        self.assign(self._leaf(cell), text)

    def held(self, node: Expr, layout: Layout) -> Registers | None:
        key = node, tuple(layout[dim] for dim in sorted_dims(node))
        return next((scope[key] for scope in self._held if key in scope), None)

    def hold(self, node: Expr, layout: Layout, registers: Registers) -> Registers:
        self._held[-1][node, tuple(layout[dim] for dim in sorted_dims(node))] = registers
        return registers

    def variable_for(self, tile: Tile, layout: Layout) -> Registers:
        """The variable's registers, which are declared here if it is new."""
        return self.held(tile, layout) or self.hold(
            tile, layout, self.spanning(tile.name, tile.dtype, tile.dims, layout)
        )

    def local(self, expr: Expr, layout: Layout, at: At) -> Expr:
        """The scalar value of a fetched tile at one of this thread's elements."""
        values: dict[Expr, Size] = {}

        def is_held(node: Expr) -> bool:
            return isinstance(node, Load | Tile) or (
                node in self._hoisted and self.held(node, layout) is not None
            )

        for node in walk(expr, stop=is_held):
            if isinstance(node, TileDim):
                values[node] = layout[node].point(self.thread, at[node])
            elif is_held(node):
                registers = self.held(node, layout)
                assert registers is not None, node
                values[node] = registers[at]
        own = substitute(expr, values)
        return narrowed(own) if self.dialect.emulates_int64 else own

    def assign_tile(self, tile: Tile, value: Expr, layout: Layout) -> None:
        registers = self.variable_for(tile, layout)
        for at in self.in_pieces(tile.dims, layout, value):
            self.set(registers[at], self.local(value, layout, at))
        self._drop_indirect()

    def hoist(self, root: Expr, layout: Layout) -> None:
        """Computes once what several of a fetched tile's elements share, as a norm's scale.

        A compiler does not merge the copies of a function that it has expanded into a branch.
        """
        dims = dims_of(root)

        def is_costly(node: Expr) -> bool:
            names = {op.name.removeprefix("approx_") for op in find(Apply, node)}
            return "fma" in names or not names.isdisjoint(COSTLY)  # an exact quotient has FMAs

        def is_shared(node: Expr) -> bool:
            return dims_of(node) < dims or bool(self.shared_by_runs(layout, node))

        for node in walk(root, stop=lambda node: not is_costly(node) or is_shared(node)):
            is_new = isinstance(node, Apply) and self.held(node, layout) is None
            if is_new and node is not root and is_costly(node) and is_shared(node):
                own, shared = sorted_dims(node), self.shared_by_runs(layout, node)
                registers = self.spanning("common", node.dtype, own, layout, shared)
                with self.over(own, layout, shared) as at:
                    self.set(registers[at], self.local(node, layout, at))
                self.hold(node, layout, registers)
                self._hoisted.add(node)

    def _drop_indirect(self) -> None:
        """Invalidates what was loaded or hoisted through a variable, since that may change."""
        for scope in self._held:
            for key in [k for k in scope if not isinstance(k[0], Tile) and find(Tile, k[0])]:
                del scope[key]
