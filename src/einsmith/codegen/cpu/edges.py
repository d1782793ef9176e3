"""The smaller register tiles that a product needs at the ends of its rows and columns."""

from __future__ import annotations

from einsmith.ir.build import minimum
from einsmith.ir.expr import Apply, Axis, Const, Size, Sym, as_expr
from einsmith.ir.linear import Linear, bounds
from einsmith.ir.walk import find


def tile_ends(filled: Size, extent: int) -> set[int] | None:
    """How far along a dim its last tile and the others are filled, if that is known."""
    filled = as_expr(minimum(filled, extent))
    if not filled.is_index or find(Sym, filled) or len(filled.free) > 1:
        return None
    return {min(max(end, 1), extent) for end in bounds(filled)}


def heights_for(height: int, strip: int, ends: set[int] | None) -> tuple[int, ...]:
    """The register tiles to generate, tallest first: short ones serve the last rows."""
    if ends is None:
        return tuple(sorted({height, -(-height * 2 // 3), -(-height // 3)}, reverse=True))
    strips = {rows for end in ends for rows in (min(end, strip), end % strip)}
    found = {own for rows in strips for own in (min(rows, height), rows % height)}
    return tuple(sorted(found - {0}, reverse=True))


def breadths_for(vectors: int, width: int, cols: Size, is_padded: bool) -> tuple[int, ...]:
    """Their vectors, the most first. Only a padded operand lets a wider one serve in its place."""
    ends = tile_ends(cols, bounds(cols)[1]) if is_padded or not as_expr(cols).free else None
    found = {-(-end // width) % vectors for end in ends} if ends else set(range(vectors))
    return tuple(sorted({vectors, *found} - {0}, reverse=True))


def has_two_ends(filled: Size, extent: int) -> bool:
    """Whether tiles are filled only as far as `tile_ends` says, and never to a point between."""
    match as_expr(minimum(filled, extent)):
        case Const():
            return True
        case Apply("min", (left, Const(most))) if most == extent:
            terms = Linear.of(left).terms.items()
            steps = [isinstance(term, Axis) and step == -extent for term, step in terms]
            return steps == [True] and bounds(left)[0] > 0
    return False
