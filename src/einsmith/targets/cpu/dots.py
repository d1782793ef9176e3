"""Products of tiles: operands are found or packed, then a micro-kernel runs on register tiles."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, all_of, apply, cast, minimum
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Const, Expr, Op, Size, as_expr, as_size, ceil_div
from einsmith.ir.linear import Linear, slope
from einsmith.ir.walk import substitute
from einsmith.lower.schedule import Schedule
from einsmith.lower.tile import Dot, Lane, Tile
from einsmith.targets.cpu import amx, words
from einsmith.targets.cpu.loops import Array, Call, Counter, Fetch, For, Node, Put, fetch
from einsmith.targets.cpu.micro import Micro, product_function
from einsmith.targets.cpu.nests import Nests
from einsmith.targets.cpu.storage import round_up, vector_width


@dataclass(frozen=True)
class _Rows:
    """The left operand: its element is `array[row + along]`."""

    array: Array
    row: Expr
    along: Expr


@dataclass(frozen=True)
class _Panels:
    """The right operand: strips as wide as the register tile, `apart` from each other."""

    array: Array
    pitch: int
    apart: int


def register_tile(dot: Dot, schedule: Schedule, device: Device) -> tuple[int, int, int]:
    """The micro-kernel's rows, its vectors in each, and their lanes."""
    m, n = dot.tile.lanes
    if dot.instruction in amx.OPCODES:
        return 2 * amx.SIDE, 2, amx.SIDE
    extent = max(n.extent, 2) if dot.instruction == "fma" else device.vector_bytes
    width = vector_width(device, extent, dot.tile.dtype.itemsize)
    rows, vectors = schedule.micro or (6, device.registers // 8)
    return min(rows, m.extent), min(vectors, -(-n.extent // width)), width


def room(dot: Dot, schedule: Schedule, device: Device) -> dict[Tile, tuple[int, ...]]:
    """The extents that let the micro-kernel run past the ends of its tiles."""
    m, n = dot.tile.lanes
    rows, vectors, width = register_tile(dot, schedule, device)
    columns = round_up(n.extent, vectors * width)
    found: dict[Tile, tuple[int, ...]] = {dot.tile: (round_up(m.extent, rows), columns)}
    if isinstance(dot.b, Tile) and dot.b.lanes == (dot.k, n):
        found[dot.b] = dot.k.extent, columns
    return found


class Product:
    """The nodes for one `Dot`."""

    def __init__(self, dot: Dot, schedule: Schedule, nests: Nests) -> None:
        self.dot = dot
        self.nests = nests
        self.storage = nests.storage
        self.m, self.n = dot.tile.lanes
        self.rows = minimum(dot.rows, self.m.extent)
        self.cols = minimum(dot.cols, self.n.extent)
        self.height, self.vectors, self.width = register_tile(dot, schedule, nests.device)
        self.body: list[Node] = []

    def nodes(self, a: Expr, b: Expr) -> tuple[Node, ...]:
        """`a` and `b` are the operands, over arrays."""
        dot, k = self.dot, self.dot.k
        depth = minimum(dot.depth, k.extent)
        if dot.instruction == "fma":
            left = self._left(cast(a, dot.tile.dtype), depth)
            right = self._tile_in_place() or self._panels(cast(b, dot.tile.dtype), k, depth)
        else:
            k, depth, left, right = self._words(a, b, depth)
        self._multiply(left, right, k, depth)
        return tuple(self.body)

    def _left(self, a: Expr, depth: Size) -> _Rows:
        m, k, nests = self.m, self.dot.k, self.nests
        if isinstance(a, Fetch) and _is_implied(a.mask, {m: self.dot.rows, k: self.dot.depth}):
            found = _split(a, m, k)
            if found is not None:
                return found
        lanes = (m, k) if nests.contiguity(a, k) >= nests.contiguity(a, m) else (k, m)
        copy = self.storage.padded("left", a.dtype, lanes)
        used = all_of([apply("lt", m, self.rows), apply("lt", k, depth)])
        self.body += nests.elementwise(
            Put(copy.array, copy.offset, a, mask=used), lanes, spill=True
        )
        found = _split(fetch(copy.array, copy.offset), m, k)
        assert found is not None
        return found

    def _tile_in_place(self) -> _Panels | None:
        b = self.dot.b
        if (
            isinstance(b, Tile)
            and b.lanes == (self.dot.k, self.n)
            and b.dtype is self.dot.tile.dtype
        ):
            place = self.storage.tile(b)
            return _Panels(place.array, place.strides[0], self.vectors * self.width)
        return None

    def _panels(self, b: Expr, k: Lane, depth: Size) -> _Panels:
        n, panel = self.n, self.vectors * self.width
        apart = k.extent * panel + 64 // b.dtype.itemsize
        array = self.storage.local("panels", b.dtype, -(-n.extent // panel) * apart)
        offset = as_expr(n // panel * apart + k * panel + n % panel)
        used = all_of([apply("lt", k, depth), apply("lt", n, self.cols)])
        self.body += self.nests.elementwise(Put(array, offset, b, mask=used), (k, n), spill=True)
        return _Panels(array, panel, apart)

    def _words(self, a: Expr, b: Expr, depth: Size) -> tuple[Lane, Size, _Rows, _Panels]:
        """The operands as 32-bit words, with the lane and the depth that count those."""
        dot, nests, m, n = self.dot, self.nests, self.m, self.n
        terms, step = 4 // a.dtype.itemsize, amx.SIDE if dot.instruction in amx.OPCODES else 1
        word = Lane("word", round_up(-(-dot.k.extent // terms), step))
        k, count = Lane("term", word.extent * terms), ceil_div(depth, terms * step) * step
        a, b = words.lengthened(a, dot.k, k), words.lengthened(b, dot.k, k)
        a = words.offset_by_128(a) if dot.instruction == "vnni" else a
        height = round_up(m.extent, self.height)
        copy, packed = words.as_words(a, m, k, word, (self.rows, count), height, nests)
        self.body += copy
        if nests.contiguity(b, k) > nests.contiguity(b, n):
            copy, b = words.as_words(b, n, k, word, (self.cols, count), n.extent, nests)
            self.body += copy
        else:
            b = words.interleaved(b, k, word)
        left = _split(packed, m, word)
        assert left is not None
        return word, count, left, self._panels(b, word, count)

    def _multiply(self, left: _Rows, right: _Panels, k: Lane, depth: Size) -> None:
        dot, storage, library = self.dot, self.storage, self.nests.library
        place, step = storage.tile(dot.tile), slope(left.along, k)
        micro = Micro(
            instruction=dot.instruction,
            dtype=dot.tile.dtype,
            operand=left.array.dtype,
            heights=_heights(self.height, self.rows),
            vectors=self.vectors,
            width=self.width,
            panels=-(-self.n.extent // (self.vectors * self.width)),
            c_pitch=place.strides[0],
            a_step="table" if step is None else step if isinstance(step, int) else "argument",
            a_aligned=left.array.alignment >= left.array.dtype.itemsize,
            b_pitch=right.pitch,
            panel_pitch=right.apart,
            fresh=dot.fresh,
        )
        stem = storage.names.fresh(f"{dot.tile.name}_dot")
        arrays, scalars = [place.array, left.array, right.array], [self.rows, self.cols, depth]
        if dot.instruction in amx.OPCODES:
            pitch = Linear.of(left.row).terms.get(self.m, round_up(k.extent, amx.SIDE))
            function = amx.product_function(library, stem, micro, pitch)
        else:
            function = product_function(library, stem, micro)
            # Rows past the last one repeat it, so that the micro-kernel needs no masks.
            row = Lane("row", round_up(self.m.extent, self.height))
            arrays.append(storage.local("starts", INT64, row.extent))
            start = substitute(left.row, {self.m: minimum(row, self.rows - 1)})
            self.body.append(For(row, row.extent, (Put(arrays[-1], row, start),)))
        if step is None:
            arrays.append(storage.local("steps", INT64, k.extent))
            self.body.append(For(k, depth, (Put(arrays[-1], k, left.along),)))
        elif not isinstance(step, int):
            scalars.append(step)
        self.body.append(Call(function, tuple((array, 0) for array in arrays), tuple(scalars)))


def _heights(height: int, rows: Size) -> tuple[int, ...]:
    """The register tiles to generate, tallest first: short ones serve the last rows."""
    if isinstance(rows, int):
        return tuple(h for h in (height * (rows >= height), rows % height) if h) or (height,)
    return tuple(sorted({height, -(-height * 2 // 3), -(-height // 3)}, reverse=True))


def _is_implied(mask: Expr, ends: dict[Lane, Size]) -> bool:
    """Whether `mask` holds wherever each lane is below its end."""
    for lane, end in ends.items():
        match end:
            case Op("min", (Expr() as left, Const())):
                # The lane is some place below a total, less where its tile starts.
                form = Linear.of(left)
                start = Linear({term: -by for term, by in form.terms.items() if term.free})
                place = Counter("place", as_size((form + start).expr()), lane)
                known = {apply("lt", lane, left): TRUE}
                mask = substitute(substitute(mask, known), {lane: place - start.expr()})
            case _:
                mask = substitute(mask, {apply("lt", lane, end): TRUE})
    return mask is TRUE


def _split(a: Fetch, m: Lane, k: Lane) -> _Rows | None:
    form = Linear.of(a.offset)
    along = Linear({term: factor for term, factor in form.terms.items() if k in term.free}).expr()
    if m in along.free:
        return None
    if (step := slope(along, k)) is not None:
        along = as_expr(k * step)
        return _Rows(a.array, substitute(a.offset, {k: 0}), along)
    return _Rows(a.array, as_expr(a.offset - along), along)
