"""The statements and chunked kernels that take a recurrence's place."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from einsmith.ir.build import apply, const, promote, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Combine, Expr, Read, Size, Tensor, ceil_div, ceil_pow2
from einsmith.ir.program import Statement
from einsmith.ir.walk import find, hint, substitute
from einsmith.plan.chunked.form import ChunkedForm
from einsmith.plan.group import Group, Write, expressions_of
from einsmith.plan.mapping import exact_type

_DEEPEST, _LEAST_TILE, _DEPTH_TILE = 256, 16, 128
_SCRATCH_TENSORS = 5


def depth_tiles(form: ChunkedForm) -> tuple[Axis, Axis] | None:
    """For a depth that no block may hold whole: its tiles, which become a batch, and one tile."""
    depth = form.depth
    if form.opposite or (isinstance(depth.extent, int) and depth.extent <= _DEEPEST):
        return None
    size = min(max(ceil_pow2(hint(depth.extent)), _LEAST_TILE), _DEPTH_TILE)
    tiles = Axis(f"{depth.name} tile", ceil_div(depth.extent, size))
    return tiles, Axis(f"{depth.name}@within", size)


def operand_type(form: ChunkedForm) -> DType | None:
    """float16 lacks the range for an operand of any other type."""
    sides = (each for each in (form.key, form.value, form.query) if each and each.free)
    if form.narrow is DType.FLOAT16 and any(exact_type(s) is not form.narrow for s in sides):
        return None
    return form.narrow


@dataclass(eq=False)
class ChunkedKernel:
    """Its writes hold `form.read`, `form.final` or `form.entry`."""

    form: ChunkedForm
    batch: tuple[Axis, ...]
    writes: list[Write]
    members: list[str]

    @property
    def reads(self) -> list[Read]:
        return find(Read, *expressions_of(self.writes))

    @property
    def buffers(self) -> int:
        """The most tensors that it takes, with its tables of gates and its segments."""
        tensors = {*(read.tensor for read in self.reads), *(write.tensor for write in self.writes)}
        return len(tensors) + _SCRATCH_TENSORS

    def group(self, tf32: bool) -> Group:
        form = replace(self.form, narrow=operand_type(self.form))
        values: dict[Axis, Size] = {axis: 0 for axis in self.batch if axis.extent == 1}
        batch = tuple(axis for axis in self.batch if axis not in values)
        if tiled := depth_tiles(form):
            tiles, depth = tiled
            inside = apply("lt", form.depth, form.depth.extent)

            def padded(value: Expr) -> Expr:
                return select(inside, value, const(0, value.dtype))

            values[form.depth] = tiles * depth.extent + depth
            batch, query = (*batch, tiles), form.query and padded(form.query)
            key, initial = padded(form.key), padded(form.initial)
            form = replace(form, depth=depth, key=key, initial=initial, query=query)
        old = self.form
        results = {old.read: form.read, old.final: form.final, old.entry: form.entry}
        writes = tuple(
            write.mapped(lambda each: substitute(substitute(each, results), values))
            for write in self.writes
        )
        sides = (form.time, form.width, form.depth)
        kept = 1 if form.opposite else 2
        axes, form = (*batch, *sides[:kept]), form.at(values)
        return Group("chunked", axes, writes, sides[kept:], tf32=tf32, chunked=form)


@dataclass
class Replacement:
    """Statements in order, and the kernels that give some of what those read."""

    statements: list[Statement] = field(default_factory=list)
    kernels: list[ChunkedKernel] = field(default_factory=list)
    _names: set[str] = field(default_factory=set)

    def tensor(self, stem: str, role: str, axes: tuple[Axis, ...], dtype: DType) -> Read:
        """A new one, which `explain` counts as part of the program's tensor `stem`."""
        name = f"{stem} {role}"
        name = f"{name} {len(self._names)}" if name in self._names else name
        self._names.add(name)
        return Read(Tensor.dense(name, dtype, tuple(axis.extent for axis in axes)), axes)

    def define(
        self,
        stem: str,
        role: str,
        axes: tuple[Axis, ...],
        value: Expr,
        reduced: tuple[Axis, ...] = (),
    ) -> Read:
        """A statement that sums `value` over `reduced`."""
        read = self.tensor(stem, role, axes, value.dtype)
        combine = Combine.SUM if reduced else None
        self.statements.append(Statement(read.tensor, axes, value, combine, reduced))
        return read

    def launch(self, form: ChunkedForm, batch: tuple[Axis, ...], into: Read, value: Expr) -> None:
        """A kernel that stores `value`, which is one of the form's results."""
        write = Write(into.tensor, into.indices, promote(value, into.dtype))
        self.kernels.append(ChunkedKernel(form, batch, [write], []))
