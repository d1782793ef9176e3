"""Loads and stores of tiles, in the widest vectors that are safe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.codegen.simt.dialect import BufferParameter, register_type
from einsmith.codegen.simt.layout import Layout, sorted_dims
from einsmith.codegen.simt.narrowing import low_word
from einsmith.codegen.simt.runs import MemoryAccess, VectorRun, run_along
from einsmith.codegen.simt.threads import At, Cell, Registers, Threads
from einsmith.ir.build import TRUE, all_of, apply, cast
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Const, Expr, Size
from einsmith.ir.walk import find
from einsmith.lower.tile import Load, Store, TileDim

_ZEROS = ("0", "0.0", "False")
"""Constants whose bits are all zero, as text, since -0.0 == 0.0."""


@dataclass(frozen=True)
class _Vectors:
    """An access as vectors along one dim."""

    dim: TileDim
    run: VectorRun

    def moved(self, at: At, step: Size) -> At:
        return {**at, self.dim: at[self.dim] + step}


@dataclass(frozen=True)
class Transfer:
    """Loads or stores one tile. Any loads in its offset and mask must have been fetched."""

    out: Threads
    buffer: BufferParameter
    access: MemoryAccess
    layout: Layout

    def _vectors(self, dims: Sequence[TileDim]) -> _Vectors | None:
        most = self.out.dialect.run_bytes
        found = [_Vectors(e, run_along(self.access, e, self.layout[e].run, most)) for e in dims]
        best = max(found, key=lambda each: each.run.width, default=None)
        return best if best and best.run.width > 1 else None

    def offset(self, at: At) -> str:
        offset = self.out.local(self.access.offset, self.layout, at)
        return self.out.text(low_word(offset) if self.out.dialect.emulates_int64 else offset)

    def mask(self, at: At) -> Expr:
        return self.out.local(self.access.mask, self.layout, at)

    def _whole(self, vectors: _Vectors, at: At) -> Expr:
        """Whether the mask holds throughout the vector that starts at `at`."""
        ends = (0, vectors.run.width - 1) if vectors.run.is_ragged else (0,)
        return all_of(self.mask(vectors.moved(at, end)) for end in ends)

    def read(self, hint: str, other: Const) -> Registers:
        out, layout = self.out, self.layout
        dims = sorted_dims(self.access.offset, self.access.mask)
        into = out.spanning(hint, self.buffer.dtype, dims, layout)
        vectors = self._vectors(dims)
        if vectors is None:
            with out.over(dims, layout) as at:
                self._read_one(into, other, at)
            return into
        width, is_ragged = vectors.run.width, vectors.run.is_ragged
        with out.over(dims, layout, {vectors.dim: width}) as at:
            whole = self._whole(vectors, at)
            mask = "" if whole is TRUE else out.variable("ok", BOOL, out.text(whole))
            offset, name = self.offset(at), out.names.fresh("run")
            lines, texts = out.dialect.load_run(self.buffer, offset, width, name, mask)
            out.line(*lines)
            for step, text in enumerate(texts):
                if mask and not is_ragged and repr(other.value) not in _ZEROS:
                    text = out.dialect.select(mask, text, out.value(other))
                out.assign(out.text(into[vectors.moved(at, step)]), text)
        if is_ragged and mask:
            # Apart from the vectors, so that no branch stands between those.
            with (
                out.over(dims, layout, {vectors.dim: width}) as at,
                out.when(apply("not", self._whole(vectors, at))),
                out.counting(width) as place,
            ):
                self._read_one(into, other, vectors.moved(at, place))
        return into

    def _read_one(self, into: Registers, other: Const, at: At) -> None:
        out, mask = self.out, self.mask(at)
        text = out.dialect.load(self.buffer, self.offset(at))
        if mask is not TRUE:
            text = out.dialect.select(out.text(mask), text, out.value(other))
        out.assign(out.text(into[at]), text)

    def write(self, value: Expr, dims: Sequence[TileDim]) -> None:
        """Stores a fetched tile whose elements all have different addresses."""
        out, layout, vectors = self.out, self.layout, self._vectors(dims)
        strides = {vectors.dim: vectors.run.width} if vectors else {}
        with out.when(out.owner(dims, layout)), out.over(dims, layout, strides) as at:
            if vectors is None:
                self._write_one(out.local(value, layout, at), at)
                return
            width, whole = vectors.run.width, self._whole(vectors, at)
            parts = out.allocate(f"{self.buffer.name}_out", value.dtype, {vectors.dim: width})
            with out.counting(width) as step:
                out.set(parts.flat(step), out.local(value, layout, vectors.moved(at, step)))
            with out.when(whole):
                texts = out.texts(*map(parts.flat, range(width)))
                out.line(*out.dialect.store_run(self.buffer, self.offset(at), texts))
            if vectors.run.is_ragged and whole is not TRUE:
                with out.when(apply("not", whole)), out.counting(width) as step:
                    self._write_one(parts.flat(step), vectors.moved(at, step))

    def _write_one(self, value: Expr, at: At) -> None:
        out = self.out
        text = out.value(value)
        with out.when(self.mask(at)):
            out.line(*out.dialect.store(self.buffer, self.offset(at), text))


def fetch(out: Threads, layout: Layout, *roots: Expr) -> None:
    """Issues every load in `roots` up front, so that their latencies overlap."""
    for load in find(Load, *roots):
        if out.held(load, layout) is None:
            buffer = out.buffer(load.tensor)
            transfer = Transfer(out, buffer, MemoryAccess.of(load), layout)
            out.hold(load, layout, transfer.read(f"{buffer.name}_in", load.other))


def store(out: Threads, step: Store, layout: Layout) -> None:
    buffer, dialect, dtype = out.buffer(step.tensor), out.dialect, step.tensor.dtype
    transfer = Transfer(out, buffer, MemoryAccess.of(step), layout)
    fetch(out, layout, step.offset, step.mask, step.value)
    if step.combine is None and not step.shared:
        transfer.write(step.value, step.dims)
        return
    with (
        out.when(out.owner(step.dims, layout)),
        out.over(step.dims, layout) as at,
        out.when(transfer.mask(at), always=True),
    ):
        offset, value = transfer.offset(at), out.local(step.value, layout, at)
        if step.shared or step.combine is None:
            out.line(*dialect.atomic(buffer, offset, out.value(value), step.combine))
            return
        # Whoever meets this element again is this thread, since its dims are whole indices.
        old = Cell(out.variable("old", register_type(dtype), dialect.load(buffer, offset)), dtype)
        merged = apply(step.combine.value, cast(old, dtype.computed), cast(value, dtype.computed))
        out.line(*dialect.store(buffer, offset, out.value(cast(merged, dtype))))
