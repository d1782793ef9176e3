"""Results on their way out. Each warp stages its own rows, so no warp waits for another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from einsmith.ir.build import TRUE
from einsmith.ir.expr import Axis, Size
from einsmith.ir.walk import find, substitute
from einsmith.lower.tile import Load, Store, Tile
from einsmith.targets.hopper.budget import SLAB, STAGING
from einsmith.targets.hopper.fragments import Fragments
from einsmith.targets.hopper.instructions import Copy
from einsmith.targets.hopper.panels import WIDTHS, corner, piece
from einsmith.targets.hopper.pipeline import Pipeline
from einsmith.targets.names import bare
from einsmith.targets.triton.descriptors import box_for

_WARP_ROWS = 16


def store(step: Store, pipeline: Pipeline, tiles: Fragments, call: Callable[[Copy], str]) -> None:
    """As boxes if it can; else row by row, which still fills whole sectors; else from registers."""
    itemsize, lanes = step.tensor.dtype.itemsize, step.lanes
    if (
        not pipeline.stagings
        or len(lanes) != 2
        or lanes[0] is not tiles.rows
        or itemsize not in (2, 4)
    ):
        _directly(step, tiles)
        return
    box = box_for(step.tensor, step.indices, step.mask, set(lanes))
    widths = [width // itemsize for width in WIDTHS if lanes[1].extent * itemsize % width == 0]
    for columns in widths:
        descriptor = piece(box, _WARP_ROWS, columns) if box and box.lanes == lanes else None
        if box and descriptor and descriptor.block[-1] * itemsize in (*WIDTHS, 16):
            with _staged(step, pipeline, tiles, columns, descriptor.block[-1] * itemsize) as start:
                tiles.out.line("es_publish_stage();")
                with tiles.out.block("if (es_elect())"):
                    at = tiles.out.narrow_indices(corner(box, *start))
                    copy = call(Copy(len(descriptor.block), "store"))
                    tiles.out.line(f"{copy}({tiles.out.map(descriptor)}, staged, {at});")
                tiles.out.line(f"staging = (staging + 1) % {pipeline.stagings};")
            return
    if find(Tile, step.offset, step.mask):
        _directly(step, tiles)
        return
    with _staged(step, pipeline, tiles, widths[0], widths[0] * itemsize) as start:
        _by_rows(step, tiles, widths[0], start)


@contextmanager
def _staged(
    step: Store, pipeline: Pipeline, tiles: Fragments, columns: int, swizzle: int
) -> Iterator[tuple[Size, Size]]:
    """Puts each piece of a warp's rows at `staged` in turn, and gives its place in the tile."""
    out, itemsize = tiles.out, step.tensor.dtype.itemsize
    strips, pairs, width = step.lanes[1].extent // columns, columns // 8, columns * itemsize
    slab, strip = Axis("slab", tiles.slabs), Axis("strip", strips)
    group, warp = Axis("group", pipeline.groups), Axis("warp", SLAB // _WARP_ROWS)
    window = {"r": ("2 * slab", 2), "c": (f"strip * {columns // 4}", columns // 4)}
    swizzled = f"staged + es_swizzled<{swizzle}>"
    with out.unrolled(slab=tiles.slabs, strip=strips), tiles.scope():
        tiles.fetch(find(Load, step.value), window)
        out.line(f"unsigned words[2][{pairs}][{itemsize // 2}];")
        with tiles.each_pair(set(step.lanes), window):
            for at, word in enumerate(tiles.pair(step.value)):
                out.line(f"words[r % 2][pair % {pairs}][{at}] = {word};")
        out.line(f"es_await_stores<{pipeline.stagings - 1}>();")
        out.line(f"const unsigned staged = stagings + staging * {STAGING};")
        if itemsize == 2:
            with out.unrolled(pair=pairs // 2):
                words = (f"words[{r}][2 * pair + {at}][0]" for at in (0, 1) for r in (0, 1))
                offset = f"lane % 16 * {width} + lane / 16 * 16 + pair * 32"
                out.line(f"es_stage({swizzled}({offset}), {', '.join(words)});")
        else:
            with out.unrolled(r=2, pair=pairs):
                offset = f"(r * 8 + lane / 4) * {width} + column * 4 + pair * 32"
                out.line(f"es_stage({swizzled}({offset}), words[r][pair][0], words[r][pair][1]);")
        with out.spelling({slab: "slab", strip: "strip", group: "group", warp: "(warp % 4)"}):
            yield (group * tiles.slabs + slab) * SLAB + warp * _WARP_ROWS, strip * columns


def _by_rows(step: Store, tiles: Fragments, columns: int, start: tuple[Size, Size]) -> None:
    """Neighbouring threads write neighbouring columns, in pairs where those are aligned."""
    out, itemsize = tiles.out, step.tensor.dtype.itemsize
    each = 2 if itemsize == 2 and tiles.is_paired(step.tensor, step.offset, step.mask) else 1
    kind = "unsigned" if each * itemsize == 4 else "unsigned short"
    count = _WARP_ROWS * columns // each
    turn, lane = Axis("r", count // 32), Axis("lane", 32)
    element = (turn * 32 + lane) * each
    places = dict(
        zip(step.lanes, (start[0] + element // columns, start[1] + element % columns), strict=True)
    )
    offset, mask = (substitute(value, places) for value in (step.offset, step.mask))
    out.line("__syncwarp();")
    with out.unrolled(r=count // 32), out.spelling({turn: "r", lane: "lane"}):
        at = f"staged - base + es_swizzled<{columns * itemsize}>({out.index(element * itemsize)})"
        target = f"*({kind}*)({out.buffer(step.tensor).name} + {out.index(offset)})"
        guard = "" if mask is TRUE else f"if ({bare(out.value(mask))}) "
        out.line(f"{guard}{target} = *({kind}*)(memory + ({at}));")


def _directly(step: Store, tiles: Fragments) -> None:
    out, lanes = tiles.out, set(step.lanes)
    buffer, parts = out.buffer(step.tensor), (step.offset, step.mask)
    # Threads that hold the same element leave it to the first of them.
    guards = ["row < 1"] * (tiles.rows not in lanes) + ["column == 0"] * (not tiles.columns(lanes))

    def guarded(statement: str) -> None:
        conditions = guards + ([] if step.mask is TRUE else [out.value(step.mask)])
        out.line(f"if ({bare(' && '.join(conditions))}) {statement}" if conditions else statement)

    with tiles.scope():
        tiles.fetch([load for load in find(Load, step.value) if tiles.registers(load) <= 32])
        if tiles.is_paired(step.tensor, *parts):
            with tiles.each_pair(lanes):
                words = tiles.pair(step.value)
                kind = "unsigned" if len(words) == 1 else "uint2"
                out.line(f"const {kind} bits = {{{', '.join(words)}}};")
                with out.block(), tiles.at_element(*parts):
                    out.line("const int c = 2 * pair;")
                    guarded(f"*({kind}*)({buffer.name} + {out.index(step.offset)}) = bits;")
        else:
            with tiles.each(lanes, step.value, *parts):
                value = out.value(step.value, step.tensor.dtype)
                guarded(*out.cuda.store(buffer, out.index(step.offset), value))
