"""A sort of each lane of some vectors, by Batcher's merge exchange (Knuth's algorithm 5.2.2M).

Each lane is a row, so no element ever changes lanes, and the rows may have any length.
"""

from __future__ import annotations

from einsmith.codegen.cpu.library import HelperLibrary
from einsmith.codegen.cpu.loops import HelperCall
from einsmith.codegen.cpu.storage import TileArray
from einsmith.ir.expr import ceil_pow2
from einsmith.lower.tile import TileDim

_SORT = """\
static void {name}({element} *terms, int64_t count, int64_t stride, int64_t top) {{
  for (int64_t p = top; p > 0; p /= 2)
    for (int64_t q = top, r = 0, gap = p; gap > 0; gap = q - p, q /= 2, r = p)
      for (int64_t i = r; i < count - gap; i = (((i | p) + 1) & ~p) | r) {{
        {vector} *first = ({vector} *)(terms + i * stride);
        {vector} *second = ({vector} *)(terms + (i + gap) * stride);
        const {vector} a = *first, b = *second, change = (a ^ b) & {sign}(a < b);
        *first = a ^ change;
        *second = b ^ change;
      }}
}}"""


def sorted_in_place(
    library: HelperLibrary, place: TileArray, dim: TileDim
) -> tuple[HelperCall, ...]:
    """Into falling order along `dim`, the tile's first."""
    dtype, lanes = place.array.dtype, place.dims[-1].extent if place.dims[1:] else 1
    width = min(lanes, max(library.device.vector_bytes // dtype.itemsize, 1))
    name, types = library.name("sort", dtype, width), library.type
    text = _SORT.format(
        name=name, element=types(dtype), vector=types(dtype, width), sign="-" * (width == 1)
    )
    sizes = dim.extent, place.strides[0], ceil_pow2(dim.extent) // 2
    function = library.define(name, text)
    return tuple(HelperCall(function, ((place.array, at),), sizes) for at in range(0, lanes, width))
