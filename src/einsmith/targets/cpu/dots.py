"""Products of tiles: operands are found or packed, then a micro-kernel runs on register tiles."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, all_of, apply, cast, conjuncts, minimum
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Const, Expr, Op, Size, as_expr
from einsmith.ir.linear import Linear, slope
from einsmith.ir.walk import substitute
from einsmith.lower.schedule import Schedule
from einsmith.lower.tile import Dot, Lane, Tile
from einsmith.targets.cpu.loops import Array, Call, Fetch, For, Node, Put, fetch
from einsmith.targets.cpu.micro import Micro, product_function
from einsmith.targets.cpu.nests import Nests
from einsmith.targets.cpu.storage import round_up, vector_width


@dataclass(frozen=True)
class _Rows:
    """The left operand: its element is `array[row + along]`."""

    array: Array
    row: Expr
    along: Expr


def register_tile(dot: Dot, schedule: Schedule, device: Device) -> tuple[int, int, int]:
    """The micro-kernel's rows, its vectors in each, and their lanes."""
    m, n = dot.tile.lanes
    width = vector_width(device, max(n.extent, 2), dot.tile.dtype.itemsize)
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


def product(dot: Dot, a: Expr, b: Expr, schedule: Schedule, nests: Nests) -> tuple[Node, ...]:
    """`a` and `b` are the operands of `dot`, over arrays."""
    storage, (m, n), k = nests.storage, dot.tile.lanes, dot.k
    dtype, place = dot.tile.dtype, storage.tile(dot.tile)
    height, vectors, width = register_tile(dot, schedule, storage.device)
    rows, cols = minimum(dot.rows, m.extent), minimum(dot.cols, n.extent)
    depth = minimum(dot.depth, k.extent)
    used = {lane: apply("lt", lane, end) for lane, end in ((m, rows), (n, cols), (k, depth))}
    given = _implied(m, dot.rows) | _implied(k, dot.depth)
    a, b = cast(a, dtype), cast(b, dtype)
    body: list[Node] = []

    left = _in_place(a, m, k, given)
    if left is None:
        lanes = (m, k) if nests.contiguity(a, k) >= nests.contiguity(a, m) else (k, m)
        copy = storage.padded("left", dtype, lanes)
        body += nests.elementwise(
            Put(copy.array, copy.offset, a, mask=all_of([used[m], used[k]])), lanes, spill=True
        )
        left = _in_place(fetch(copy.array, copy.offset), m, k, given)
        assert left is not None

    panel = vectors * width
    if isinstance(dot.b, Tile) and dot.b.lanes == (k, n) and dot.b.dtype is dtype:
        source = storage.tile(dot.b)
        right, pitch, panel_pitch = source.array, source.strides[0], panel
    else:
        pitch, panel_pitch = panel, k.extent * panel + 64 // dtype.itemsize
        right = storage.local("panels", dtype, -(-n.extent // panel) * panel_pitch)
        offset = as_expr(n // panel * panel_pitch + k * panel + n % panel)
        whole = all_of([used[k], used[n]])
        body += nests.elementwise(Put(right, offset, b, mask=whole), (k, n), spill=True)

    # Rows past the last one repeat it, so that the micro-kernel needs no masks.
    row = Lane("row", round_up(m.extent, height))
    starts = storage.local("starts", INT64, row.extent)
    start = substitute(left.row, {m: minimum(row, rows - 1)})
    body.append(For(row, row.extent, (Put(starts, row, start),)))
    arrays = [place.array, left.array, starts, right]
    scalars: list[Size] = [rows, cols, depth]
    step = slope(left.along, k)
    if step is None:
        steps = storage.local("steps", INT64, k.extent)
        body.append(For(k, depth, (Put(steps, k, left.along),)))
        arrays.append(steps)
    elif not isinstance(step, int):
        scalars.append(step)
    micro = Micro(
        dtype=dtype,
        heights=_heights(height, rows),
        vectors=vectors,
        width=width,
        c_pitch=place.strides[0],
        a_step="table" if step is None else step if isinstance(step, int) else "argument",
        a_aligned=left.array.alignment >= dtype.itemsize,
        b_pitch=pitch,
        panel_pitch=panel_pitch,
        fresh=dot.fresh,
    )
    function = product_function(nests.library, storage.names.fresh(f"{dot.tile.name}_dot"), micro)
    return (*body, Call(function, tuple((array, 0) for array in arrays), tuple(scalars)))


def _heights(height: int, rows: Size) -> tuple[int, ...]:
    """The register tiles to generate, tallest first: short ones serve the last rows."""
    if isinstance(rows, int):
        return tuple(h for h in (height * (rows >= height), rows % height) if h) or (height,)
    return tuple(sorted({height, -(-height * 2 // 3), -(-height // 3)}, reverse=True))


def _implied(lane: Lane, end: Size) -> set[Expr]:
    """Conditions that hold wherever `lane` is below `end`."""
    found = {TRUE, apply("lt", lane, end)}
    match end:
        case Op("min", (first, second)):
            found |= _implied(lane, first) | _implied(lane, second)
        case Op("max", (first, Const(0))):
            found |= _implied(lane, first)
    return found


def _in_place(a: Expr, m: Lane, k: Lane, given: set[Expr]) -> _Rows | None:
    if not isinstance(a, Fetch) or not given.issuperset(conjuncts(a.mask)):
        return None
    form = Linear.of(a.offset)
    along = Linear({term: factor for term, factor in form.terms.items() if k in term.free}).expr()
    if m in along.free:
        return None
    if (step := slope(along, k)) is not None:
        along = as_expr(k * step)
        return _Rows(a.array, substitute(a.offset, {k: 0}), along)
    return _Rows(a.array, as_expr(a.offset - along), along)
