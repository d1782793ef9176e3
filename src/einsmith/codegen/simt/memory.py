"""Loads and stores of tiles, in the widest vectors that are safe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.codegen.simt.dialect import BufferParameter, register_type
from einsmith.codegen.simt.layout import Layout, sorted_dims
from einsmith.codegen.simt.narrowing import low_word
from einsmith.codegen.simt.runs import MemoryAccess, VectorRun, readable, run_along
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.threads import At, Cell, Registers, Threads
from einsmith.codegen.simt.windows import fetch_window, windows_of
from einsmith.ir.build import FALSE, TRUE, all_of, apply, cast, conjuncts, in_range
from einsmith.ir.dtypes import BOOL, FLOAT32
from einsmith.ir.expr import Apply, Const, Expr, Size
from einsmith.ir.walk import find
from einsmith.lower.tile import Kernel, Load, PrivateTensor, Store, TileDim, operands, steps

_ZEROS = ("0", "0.0", "False")
"""Constants whose bits are all zero, as text, since -0.0 == 0.0."""


@dataclass(frozen=True)
class _Vectors:
    """An access as vectors along one dim."""

    dim: TileDim
    run: VectorRun

    def moved(self, at: At, step: Size) -> At:
        """The element at a `step` in memory, of the vector whose first register is `at`."""
        place = self.run.width - 1 - step if self.run.is_reversed else step
        return {**at, self.dim: at[self.dim] + place}


@dataclass(frozen=True)
class Transfer:
    """Loads or stores one tile. Any loads in its offset and mask must have been fetched."""

    out: Threads
    buffer: BufferParameter
    access: MemoryAccess
    layout: Layout
    readable: int = 0
    """If known, the elements that the tensor spans. A vector may then take masked ones too."""
    is_fill_unused: bool = False

    def _vectors(self, dims: Sequence[TileDim]) -> _Vectors | None:
        dialect = self.out.dialect
        most = dialect.product_run_bytes if self.buffer.is_panel else dialect.run_bytes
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

    def _is_touched(self, vectors: _Vectors, at: At) -> Expr:
        """It holds wherever the mask does for any element of the vector."""
        first, last = (vectors.moved(at, end) for end in (0, vectors.run.width - 1))
        return all_of(
            apply("or", *(self.out.local(part, self.layout, end) for end in (first, last)))
            for part in conjuncts(self.access.mask)
        )

    def _is_inside(self, vectors: _Vectors, at: At) -> Expr:
        offset = self.out.local(self.access.offset, self.layout, vectors.moved(at, 0))
        return in_range(offset, self.readable - vectors.run.width + 1)

    def _pieces(
        self, dims: Sequence[TileDim], vectors: _Vectors | None, shared: Mapping[TileDim, int] = {}
    ) -> Iterator[At]:
        strides = {**shared, **({vectors.dim: vectors.run.width} if vectors else {})}
        return self.out.in_pieces(dims, self.layout, self.access.mask, strides)

    def read(self, hint: str, other: Const) -> Registers:
        out, dims = self.out, sorted_dims(self.access.offset, self.access.mask)
        vectors = self._vectors(dims)
        shared = out.shared_by_runs(self.layout, self.access.offset, self.access.mask)
        into = out.spanning(hint, self.buffer.dtype, dims, self.layout, shared)
        # Single loads at a row's ends would wait for memory a second time, after the vectors.
        spills = vectors is not None and vectors.run.is_ragged and self.readable > 0
        for at in self._pieces(dims, vectors, shared):
            if vectors is None:
                self._read_one(into, other, at)
            else:
                self._read_vector(into, other, vectors, at, spills)
        if vectors is None or not vectors.run.is_ragged:
            return into
        # These come apart from the vectors, so that no branch stands between those.
        for at in self._pieces(dims, vectors) if not spills or self._has_tail(vectors) else ():
            missed = apply("not", self._whole(vectors, at))
            if spills and missed is not FALSE:
                outside = apply("not", self._is_inside(vectors, at))
                missed = all_of([self._is_touched(vectors, at), outside])
            if missed is not FALSE:
                with out.when(missed), out.counting(vectors.run.width) as place:
                    self._read_one(into, other, vectors.moved(at, place))
        return into

    def _has_tail(self, vectors: _Vectors) -> bool:
        return self.readable % vectors.run.width != 0

    def _read_vector(
        self, into: Registers, other: Const, vectors: _Vectors, at: At, spills: bool
    ) -> None:
        out, taken = self.out, self._whole(vectors, at)
        if spills and taken is not TRUE:
            taken = all_of([self._is_touched(vectors, at), self._is_inside(vectors, at)])
        mask = "" if taken is TRUE else out.variable("ok", BOOL, out.text(taken))
        offset, name = self.offset(vectors.moved(at, 0)), out.names.fresh("run")
        lines, texts = out.dialect.load_run(self.buffer, offset, vectors.run.width, name, mask)
        out.line(*lines)
        for step, text in enumerate(texts):
            if spills:
                own = TRUE if self.is_fill_unused else self.mask(vectors.moved(at, step))
                if own is not TRUE:
                    text = out.dialect.select(out.text(own), text, out.value(other))
            elif mask and not vectors.run.is_ragged and repr(other.value) not in _ZEROS:
                text = out.dialect.select(mask, text, out.value(other))
            out.assign(out.text(into[vectors.moved(at, step)]), text)

    def _read_one(self, into: Registers, other: Const, at: At) -> None:
        out, mask = self.out, self.mask(at)
        text = out.dialect.load(self.buffer, self.offset(at))
        if mask is not TRUE:
            text = out.dialect.select(out.text(mask), text, out.value(other))
        out.assign(out.text(into[at]), text)

    def write(self, value: Expr, dims: Sequence[TileDim]) -> None:
        """Stores a fetched tile whose elements all have different addresses."""
        out, layout, vectors = self.out, self.layout, self._vectors(dims)
        with out.when(out.owner(dims, layout)):
            for at in self._pieces(dims, vectors):
                if vectors is None:
                    self._write_one(out.local(value, layout, at), at)
                else:
                    self._write_vector(value, vectors, at)

    def _write_vector(self, value: Expr, vectors: _Vectors, at: At) -> None:
        out, width, whole = self.out, vectors.run.width, self._whole(vectors, at)
        dtype, pair = value.dtype, out.dialect.functions.get((f"pair_of_{value.dtype}", FLOAT32))
        match value:
            case Apply("cast", (wide,)) if pair and wide.dtype is FLOAT32:
                value = wide
        parts = out.allocate(f"{self.buffer.name}_out", value.dtype, {vectors.dim: width})
        with out.counting(width) as step:
            out.set(parts.flat(step), out.local(value, self.layout, vectors.moved(at, step)))
        with out.when(whole):
            texts = out.texts(*map(parts.flat, range(width)))
            store = out.dialect.store_run
            if pair and value.dtype is not dtype:
                store = out.dialect.store_pairs
                texts = [pair.format(*texts[low : low + 2]) for low in range(0, width, 2)]
            offset = self.offset(vectors.moved(at, 0))
            out.line(*store(self.buffer, offset, texts))
        if vectors.run.is_ragged and whole is not TRUE:
            with out.when(apply("not", whole)), out.counting(width) as step:
                part = parts.flat(step)
                own = part if part.dtype is dtype else cast(part, dtype)
                self._write_one(own, vectors.moved(at, step))

    def _write_one(self, value: Expr, at: At) -> None:
        out = self.out
        text = out.value(value)
        with out.when(self.mask(at)):
            out.line(*out.dialect.store(self.buffer, self.offset(at), text))


def _is_guarded(load: Load, kernel: Kernel) -> bool:
    """Whether a store or a `select` drops its value wherever its own mask does not hold."""
    needed = set(conjuncts(load.mask))
    roots = [
        root
        for step in steps(kernel.body)
        if not (isinstance(step, Store) and needed <= {*conjuncts(step.mask)})
        for root in operands(step)
    ]
    seen: set[Expr] = set()
    while roots:
        if (node := roots.pop()) not in seen:
            seen.add(node)
            match node:
                case Apply("select", (condition, _, other)) if needed <= {*conjuncts(condition)}:
                    roots += condition, other
                case _:
                    roots += node.children
    return load not in seen


def fetch(out: Threads, layout: Layout, *roots: Expr) -> None:
    """Issues every load in `roots` up front, so that their latencies overlap."""
    s, loads = SimtSchedule.of(out.kernel.schedule), find(Load, *roots)
    if s.run and out.dialect.language == "cuda":
        for window in windows_of((x for x in loads if not out.held(x, layout)), out, layout):
            fetch_window(out, window, layout)
    for load in loads:
        if isinstance(load.tensor, PrivateTensor):
            out.hold(load, layout, out.private(load.tensor, load.indices, layout))
        elif out.held(load, layout) is None:
            buffer = out.buffer(load.tensor)
            span = 0 if buffer.written or s.align == 1 else readable(load.tensor)
            transfer = Transfer(
                out,
                buffer,
                MemoryAccess.of(load),
                layout,
                span,
                span > 0 and _is_guarded(load, out.kernel),
            )
            out.hold(load, layout, transfer.read(f"{buffer.name}_in", load.other))


def store(out: Threads, step: Store, layout: Layout) -> None:
    if isinstance(step.tensor, PrivateTensor):
        registers = out.private(step.tensor, step.indices, layout)
        with out.over(step.dims, layout) as at:
            out.set(registers[at], out.local(step.value, layout, at))
        return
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
