"""Products of tiles: operands are found or packed, then a micro-kernel runs on register tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith.codegen.cpu import amx, words
from einsmith.codegen.cpu.direct import LONGEST_REACH, reach
from einsmith.codegen.cpu.edges import breadths_for, has_two_ends, heights_for, tile_ends
from einsmith.codegen.cpu.loops import Branch, CArray, Fetch, For, HelperCall, Node, Put, fetch
from einsmith.codegen.cpu.micro import Micro, Warmed, asked_tile, product_function
from einsmith.codegen.cpu.nests import Nests
from einsmith.codegen.cpu.proofs import is_implied
from einsmith.codegen.cpu.row_offsets import RowOffsets, split_offset
from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.cpu.storage import LINE, TileArray, vector_width
from einsmith.codegen.sizes import round_up
from einsmith.devices.device import Device
from einsmith.devices.instructions import Instruction, instructions_for
from einsmith.errors import TargetError
from einsmith.ir.build import TRUE, all_of, apply, cast, conjuncts, const, maximum, minimum
from einsmith.ir.dtypes import INT32, INT64
from einsmith.ir.expr import Const, Expr, Size, Sym, as_expr, ceil_div, product
from einsmith.ir.linear import Linear, bounds, slope
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Dot, Load, Tile, TileDim

_BUILT_IN = ("fma", "vnni", "avx512_bf16", "sdot", *amx.OPCODES)
_PAGE = 4096


@dataclass(frozen=True)
class _Panels:
    """The right operand: strips as wide as the register tile, `apart` from each other."""

    array: CArray
    pitch: int
    apart: int
    start: Size = 0
    terms: CArray | None = None
    """Each term's offset, where no pitch gives it. Nothing past the last column may be read."""
    following: Size | None = None
    """Where a pre-pass has put the panels that are used next."""


@dataclass(frozen=True)
class Lines:
    """Cache lines of a tensor: `offset` is in bytes, for each `line`."""

    array: CArray
    line: TileDim
    offset: Expr

    @property
    def count(self) -> int:
        return self.line.extent


def register_tile(dot: Dot, schedule: CpuSchedule, device: Device) -> tuple[int, int, int]:
    """The micro-kernel's rows, its vectors in each, and their lanes."""
    m, n = dot.tile.dims
    if dot.instruction in amx.OPCODES:
        return 2 * amx.SIDE, 2, amx.SIDE
    extent = max(n.extent, 2) if dot.instruction == "fma" else device.vector_bytes
    if added := _added(dot.instruction, device):
        extent = added.shape[1]
    width = vector_width(device, extent, dot.tile.dtype.itemsize)
    rows, vectors = asked_tile(schedule) or (6, device.registers // 8)
    return min(rows, m.extent, 32), min(vectors, -(-n.extent // width), 8), width


def room(dot: Dot, schedule: CpuSchedule, device: Device) -> dict[Tile, tuple[int, ...]]:
    """The extents that let the micro-kernel run past the ends of its tiles."""
    m, n = dot.tile.dims
    rows, vectors, width = register_tile(dot, schedule, device)
    columns = round_up(n.extent, vectors * width)
    found: dict[Tile, tuple[int, ...]] = {dot.tile: (round_up(m.extent, rows), columns)}
    if isinstance(dot.b, Tile) and dot.b.dims == (dot.k, n):
        found[dot.b] = dot.k.extent, columns
    return found


def cache_spread(pitch: int) -> int:
    """The bytes of cache that each line takes up, of lines that lie `pitch` bytes apart.

    At a large power of two they compete for a few of the cache's sets.
    """
    return max(math.gcd(pitch, _PAGE), LINE) if pitch >= LINE else 0


def is_worth_copying(spread: int, depth: int, panels: int, device: Device) -> bool:
    """For a transposed left operand. Read in place, it would leave the cache between panels."""
    return panels > 2 and depth * spread > 1.5 * device.local_bytes


class DotLowering:
    """One `Dot`, whose operands over arrays are `a` and `b`.

    `prepared` packs the right operand. `multiply` then does some of the rows, or all of them.
    """

    def __init__(
        self, dot: Dot, a: Expr, b: Expr, schedule: CpuSchedule, nests: Nests, is_whole: bool
    ) -> None:
        """If it `is_whole`, only an epilogue reads its sums, which may then have gaps."""
        self.dot, self.nests, self.storage = dot, nests, nests.storage
        self.m, self.n = dot.tile.dims
        self.cols = minimum(dot.cols, self.n.extent)
        self.height, self.vectors, self.width = register_tile(dot, schedule, nests.device)
        self.panels = -(-self.n.extent // (self.vectors * self.width))
        added = _added(dot.instruction, nests.device)
        self.builtin = added.builtin if added else ""
        self.prepared: list[Node] = []
        self.k, self.depth = dot.k, minimum(dot.depth, dot.k.extent)
        self.column: Expr = self.n
        """Where the sums of each point of `n` lie in a row."""
        self.terms: TileDim | None = None
        """Where `k` counts words, the dim over the terms that they hold."""
        if dot.instruction == "fma" or a.dtype.itemsize >= 4:
            self.a = cast(a, dot.tile.dtype)
            found = self._prepacked(b, schedule, 1) if b.dtype is dot.tile.dtype else None
            found = found or (self._direct(b) if schedule.direct and is_whole else None)
            found = found or self._right_in_place() or self._unpacked(b)
            self.right: _Panels = found or self._packed(cast(b, dot.tile.dtype))
        else:
            self.a = self._left_in_words(a)
            found = self._prepacked(b, schedule, 4 // a.dtype.itemsize)
            self.right = found or self._packed(self._right_in_words(b))
        self.left = self._left_in_place(may_skip=is_whole)
        self.is_copied_by_columns = self._thrashes()
        """Whether the left operand is transposed, and each strip of it is copied for that."""
        if self.is_copied_by_columns:
            self.left = None

    def _thrashes(self) -> bool:
        if self.left is None or self.left.array.size or slope(self.left.row, self.m) != 1:
            return False
        if self.skips_rows:
            return False
        step = slope(self.left.along, self.k)
        pitch = step * self.left.array.dtype.itemsize if isinstance(step, int) else 0
        spread = cache_spread(pitch)
        return is_worth_copying(spread, self.k.extent, self.panels, self.nests.device)

    def _left_in_place(self, may_skip: bool) -> RowOffsets | None:
        """A plain load needs no copy if its mask holds wherever it counts, or picks whole rows."""
        a, ends = self.a, {self.m: self.dot.rows, self.k: self.dot.depth}
        if self.terms is not None or not isinstance(a, Fetch):
            return None
        found = split_offset(a, self.m, self.k)
        if found is None or is_implied(a.mask, ends):
            return found
        counts = all_of(part for part in conjuncts(a.mask) if not is_implied(part, ends))
        is_whole_rows = self.k not in counts.free and counts.is_index and a.other.value == 0
        return replace(found, counts=counts) if may_skip and is_whole_rows else None

    @property
    def skips_rows(self) -> bool:
        return self.left is not None and self.left.counts is not TRUE

    def _prepacked(self, b: Expr, schedule: CpuSchedule, each: int) -> _Panels | None:
        """The tile as `lower.panels` stored it, if in the panels and words that are needed here."""
        dot, panel, load = self.dot, self.vectors * self.width, self.dot.b
        if (
            schedule.panel != (panel, each)
            or not isinstance(b, Fetch)
            or not isinstance(load, Load)
        ):
            return None
        is_whole = dot.k.extent == self.k.extent * each and as_expr(dot.depth).is_index
        if not is_whole or not is_implied(b.mask, {self.n: dot.cols, dot.k: dot.depth}):
            return None
        array, apart = b.array, self.k.extent * panel
        if each > 1:
            array = replace(array, name=f"((const int32_t *){array.name})", dtype=INT32)
        start = substitute(b.offset, {self.n: 0, dot.k: 0}) // each
        size, whole = self.panels * apart, product(load.tensor.shape) // each
        following = None if size == whole else (start + size) % whole
        return _Panels(array, panel, apart, start, following=following)

    def _direct(self, b: Expr) -> _Panels | None:
        k, n, panel = self.k, self.n, self.vectors * self.width
        if not isinstance(b, Fetch) or b.dtype is not self.dot.tile.dtype or not b.offset.is_index:
            return None
        parts = split_offset(b, n, k)
        span = reach(parts.row, n) if parts and self.width > 1 else None
        is_plain = is_implied(b.mask, {n: self.dot.cols, k: self.dot.depth})
        is_plain &= b.array.alignment >= b.dtype.itemsize
        if parts is None or span is None or span > LONGEST_REACH * n.extent or not is_plain:
            return None
        first, terms = substitute(parts.row, {n: 0}), self.storage.local("terms", INT64, k.extent)
        self.prepared.append(For(k, self.depth, (Put(terms, k, parts.along),)))
        self.column, self.panels = as_expr(parts.row - first), -(-span // panel)
        return _Panels(b.array, 0, panel, first, terms)

    def sums(self, place: TileArray, start: Size) -> Fetch:
        """The tile of sums, as `multiply` leaves it at `place`."""
        offset = as_expr(substitute(place.offset, {self.n: self.column}) + start)
        inside = TRUE if self.column is self.n else apply("lt", self.n, self.cols)
        return Fetch(place.array, offset, inside, Const(0, place.array.dtype))

    def _right_in_place(self) -> _Panels | None:
        b, dtype = self.dot.b, self.dot.tile.dtype
        if isinstance(b, Tile) and b.dims == (self.k, self.n) and b.dtype is dtype:
            place = self.storage.tile(b)
            return _Panels(place.array, place.strides[0], self.vectors * self.width)
        return None

    def _unpacked(self, b: Expr) -> _Panels | None:
        """A dense tile that only a few rows use, as a cache's values are, repays no copy."""
        k, n, panel = self.k, self.n, self.vectors * self.width
        if not isinstance(b, Fetch) or b.dtype is not self.dot.tile.dtype:
            return None
        is_dense = (slope(b.offset, k), slope(b.offset, n)) == (n.extent, 1)
        is_whole = self.cols == n.extent and n.extent % panel == 0
        is_plain = b.array.alignment >= b.dtype.itemsize and is_implied(b.mask, {k: self.dot.depth})
        if not (is_dense and is_whole and is_plain) or self.m.extent > 2 * self.height:
            return None
        return _Panels(b.array, n.extent, panel, substitute(b.offset, {k: 0, n: 0}))

    def _packed(self, b: Expr) -> _Panels:
        k, n, panel = self.k, self.n, self.vectors * self.width
        apart = k.extent * panel + LINE // b.dtype.itemsize
        array = self.storage.local("panels", b.dtype, self.panels * apart)
        offset = as_expr(n // panel * apart + k * panel + n % panel)
        used = all_of([apply("lt", k, self.depth), apply("lt", n, self.cols)])
        put = Put(array, offset, self._tabulated(b), mask=used)
        self.prepared += self.nests.elementwise(put, (k, n), spill=True)
        return _Panels(array, panel, apart)

    def _tabulated(self, b: Expr) -> Expr:
        """`b` with a table of its terms' offsets, where it takes divisions to find them."""
        k, n, tabled = self.k, self.n, dict[Expr, Expr]()
        for node in find(Fetch, b) if n.extent > self.width else ():
            parts = split_offset(node, n, k) if node.offset.is_index and n in node.free else None
            if parts and slope(parts.along, k) is None and self.nests.is_cheap_along(node, n):
                table = self.storage.local("terms", INT64, k.extent)
                self.prepared.append(For(k, self.depth, (Put(table, k, parts.along),)))
                tabled[node] = node.rebuilt((as_expr(parts.row + fetch(table, k)), node.mask))
        return substitute(b, tabled)

    def _left_in_words(self, a: Expr) -> Expr:
        """Makes `k` and `depth` count 32-bit words, and gives `a` as those or as their terms."""
        dot = self.dot
        each, step = 4 // a.dtype.itemsize, amx.SIDE if dot.instruction in amx.OPCODES else 1
        self.k = word = TileDim("word", round_up(-(-dot.k.extent // each), step))
        self.terms = terms = TileDim("term", word.extent * each)
        self.depth = ceil_div(self.depth, each * step) * step
        is_offset = dot.instruction == "vnni" and not self.builtin
        if whole := words.whole_words(a, dot.k, word, {self.m: dot.rows, dot.k: dot.depth}):
            return words.offset_by_128(whole) if is_offset else whole
        a = words.lengthened(a, dot.k, terms)
        return words.offset_by_128(a) if is_offset else a

    def _right_in_words(self, b: Expr) -> Expr:
        nests, n, terms, word = self.nests, self.n, self.terms, self.k
        assert terms is not None
        b = words.lengthened(b, self.dot.k, terms)
        if nests.contiguity(b, terms) <= nests.contiguity(b, n):
            return words.interleaved(b, terms, word)
        copy, b = words.as_words(b, n, terms, word, (self.cols, self.depth), n.extent, nests)
        self.prepared += copy
        return b

    def multiply(
        self,
        c: TileArray,
        start: Size,
        top: Size,
        is_first: Expr,
        result: Lines | None = None,
        later: Sequence[Fetch] = (),
        is_last: Expr = TRUE,
    ) -> tuple[Node, ...]:
        """The rows from `top`, as many as the first dim of `c`, which begin at its `start`.

        Prefetched meanwhile are the lines of `result`, and in the last step the tiles of `later`.
        """
        m, k, storage, library = c.dims[0], self.k, self.storage, self.nests.library
        remaining = minimum(self.dot.rows, self.m.extent) - top
        rows = minimum(remaining, m.extent)
        register_tiles = self.panels * -(-m.extent // self.height)
        warmed = {} if self.skips_rows else _warmed(later, m, self.n)
        if self.dot.instruction in amx.OPCODES:
            result, warmed = None, {}
        body, left = self._left(m, top, rows)
        step = slope(left.along, k)
        cols = substitute(self.column, {self.n: self.cols - 1}) + 1
        filled = None if self.skips_rows else tile_ends(self.dot.rows, self.m.extent)
        is_exact = filled and has_two_ends(self.dot.rows, self.m.extent)
        pitch, (fetches, pace) = slope(left.row, m) if is_exact else None, self._fetched_ahead()
        micro = Micro(
            instruction=self.dot.instruction,
            builtin=self.builtin,
            dtype=c.array.dtype,
            operand=left.array.dtype,
            heights=heights_for(self.height, m.extent, filled),
            skips_rows=self.skips_rows,
            breadths=breadths_for(self.vectors, self.width, cols, self.right.terms is None),
            width=self.width,
            panels=self.panels,
            looks_ahead=self._is_streamed(),
            warms=-(-result.count // register_tiles) if result else 0,
            c_pitch=c.strides[0],
            a_step="table" if step is None else step if isinstance(step, int) else "argument",
            a_aligned=left.array.alignment >= left.array.dtype.itemsize,
            b_pitch=self.right.pitch,
            is_direct=self.right.terms is not None,
            panel_pitch=self.right.apart,
            fetches=fetches,
            warmed=tuple(warmed.values()),
            depth=k.extent,
            is_paced=not isinstance(pace, int),
            a_pitch=pitch if isinstance(pitch, int) else None,
        )
        stem = storage.names.fresh(f"{self.dot.tile.name}_dot")
        arrays = [left.array, self.right.array]
        scalars, origin = [rows, cols, self.depth, is_first], as_expr(0)
        if self.dot.instruction in amx.OPCODES:
            apart = Linear.of(left.row).terms.get(m, k.extent)
            function = amx.product_function(library, stem, micro, apart)
        elif micro.a_pitch is not None:
            function, origin = product_function(library, stem, micro), substitute(left.row, {m: 0})
        elif self.skips_rows:
            function = product_function(library, stem, micro)
            listing, tables, count = self._listed(left, c, rows)
            clearing = Branch(is_first, self._cleared(c, start, rows))
            body, arrays = (*body, clearing, *listing), [*arrays, *tables]
            scalars = [count, cols, self.depth, 0]
        else:
            function = product_function(library, stem, micro)
            # Rows past the last one repeat it, so that the micro-kernel needs no masks.
            row = TileDim("row", round_up(m.extent, self.height) + self.height * micro.looks_ahead)
            arrays.append(storage.local("starts", INT64, row.extent))
            last = (remaining if micro.looks_ahead else rows) - 1
            first = substitute(left.row, {m: minimum(row, last)})
            body += (For(row, row.extent, (Put(arrays[-1], row, first),)),)
        scalars += [apply("lt", top, 1)] * micro.is_offset
        scalars += [is_last] * bool(warmed) + [pace] * micro.is_paced
        if step is None:
            arrays.append(storage.local("steps", INT64, k.extent))
            self.prepared.append(For(k, self.depth, (Put(arrays[-1], k, left.along),)))
        elif not isinstance(step, int):
            scalars.append(step)
        if self.right.terms:
            arrays.append(self.right.terms)
        if result:
            line = TileDim("line", micro.warms * register_tiles)
            arrays += [result.array, storage.local("lines", INT64, line.extent)]
            offset = substitute(result.offset, {result.line: minimum(line, result.count - 1)})
            body += (For(line, line.extent, (Put(arrays[-1], line, offset),)),)
        starts = [origin, self.right.start, *[0] * (len(arrays) - 2)]
        addresses = ((c.array, start), *zip(arrays, starts, strict=True))
        if self.right.following is not None:
            share = pace * (self.panels * k.extent) // self.right.array.dtype.itemsize
            addresses += ((self.right.array, self.right.following + top // self.height * share),)
        addresses += tuple((x.array, substitute(x.offset, {m: 0, self.n: 0})) for x in warmed)
        if micro.is_offset:
            columns = self.panels * self.vectors * self.width
            addresses += ((storage.local("excess", INT32, columns), 0),)
        return (*body, HelperCall(function, addresses, tuple(scalars)))

    def _fetched_ahead(self) -> tuple[int, Size]:
        """The bytes for each term of a register tile that bring in the next panels just in time:
        at the hinted sizes, and in a call."""
        if self.right.following is None:
            return 0, 0
        rows = as_expr(minimum(self.dot.rows, self.m.extent))
        hinted = substitute(rows, {symbol: symbol.hint for symbol in find(Sym, rows)})
        size = self.right.pitch * self.right.array.dtype.itemsize
        most = -(-size // max(bounds(hinted)[1] // self.height, 1))
        if hinted is rows:
            return most, most
        return most, minimum(ceil_div(size, maximum(rows // self.height, 1)), most)

    def _listed(
        self, left: RowOffsets, c: TileArray, rows: Size
    ) -> tuple[tuple[Node, ...], list[CArray], Expr]:
        """Lists the rows that count: where each starts in `a` and in `c`, and how many they are."""
        m, storage = c.dims[0], self.storage
        places = {"starts": left.row, "targets": as_expr(m * c.strides[0])}
        tables = [storage.local(name, INT64, m.extent + self.height) for name in places]
        counter = storage.local("count", INT64, 1)
        count, spare = fetch(counter, 0), TileDim("spare", self.height)
        appended = (Put(t, count, place) for t, place in zip(tables, places.values(), strict=True))
        raised = Put(counter, as_expr(0), as_expr(count + cast(left.counts, INT64)))
        # The spare rows of a register tile repeat the last, and store the same sums again.
        repeated = (Put(t, as_expr(count + spare), fetch(t, maximum(count - 1, 0))) for t in tables)
        listing = (
            Put(counter, as_expr(0), as_expr(0)),
            For(m, rows, (*appended, raised)),
            For(spare, spare.extent, tuple(repeated)),
        )
        return listing, tables, count

    def _cleared(self, c: TileArray, start: Size, rows: Size) -> tuple[Node, ...]:
        m, column = c.dims[0], TileDim("column", self.panels * self.vectors * self.width)
        offset, zero = as_expr(start + m * c.strides[0] + column), const(0, c.array.dtype)
        put = Put(c.array, offset, zero, mask=apply("lt", m, rows))
        return self.nests.elementwise(put, (m, column))

    def _is_streamed(self) -> bool:
        """Whether each row of `a` is a new run of a tensor, which no prefetcher can foresee."""
        if self.left is None or slope(self.left.along, self.k) != 1:
            return False
        if 0 < self.left.array.size * self.a.dtype.itemsize < self.nests.device.cache_bytes // 2:
            return False
        return 64 <= self.k.extent <= 768 and not self.skips_rows  # a long run needs no help

    def _left(self, m: TileDim, top: Size, rows: Size) -> tuple[tuple[Node, ...], RowOffsets]:
        """The rows from `top`, and before them the statements that copy them, if any."""
        k, nests, moved = self.k, self.nests, {self.m: top + m}
        if self.left is not None:
            row, counts = (substitute(each, moved) for each in (self.left.row, self.left.counts))
            return (), replace(self.left, row=row, counts=counts)
        a = substitute(self.a, moved)
        height = round_up(m.extent, self.height)
        if self.terms is not None and a.dtype is INT32:
            place = self.storage.padded("words", INT32, (m, k), (height, k.extent))
            used = all_of([apply("lt", m, rows), apply("lt", k, self.depth)])
            put = Put(place.array, place.offset, a, mask=used)
            body, copy = nests.elementwise(put, (m, k), spill=True), fetch(put.array, put.offset)
        elif self.terms is not None:
            body, copy = words.as_words(a, m, self.terms, k, (rows, self.depth), height, nests)
        else:
            dims = (m, k) if nests.contiguity(a, k) >= nests.contiguity(a, m) else (k, m)
            place = self.storage.padded("left", a.dtype, dims)
            used = all_of([apply("lt", m, rows), apply("lt", k, self.depth)])
            body = nests.elementwise(Put(place.array, place.offset, a, mask=used), dims, spill=True)
            copy = fetch(place.array, place.offset)
        found = split_offset(copy, m, k)
        assert found is not None
        return body, found


def _warmed(accesses: Sequence[Fetch], m: TileDim, n: TileDim) -> dict[Fetch, Warmed]:
    """Those that are runs along `n`, evenly spaced along `m`."""
    runs = (each for each in accesses if each.offset.is_index and slope(each.offset, n) == 1)
    return {
        each: Warmed(pitch * each.dtype.itemsize, each.dtype.itemsize)
        for each in runs
        if isinstance(pitch := slope(each.offset, m), int) and pitch > 0
    }


def _added(name: str, device: Device) -> Instruction | None:
    """The instruction, if it is one that the user added."""
    found = next((each for each in instructions_for(device) if each.name == name), None)
    if found and found.builtin:
        return found
    if name not in _BUILT_IN:
        raise TargetError(f"the instruction {name!r} needs a `builtin` to run on a CPU")
    return None
