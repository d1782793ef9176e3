"""Operands for instructions that take several small terms in each 32-bit word."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.cpu.library import scalar_type, unsigned
from einsmith.codegen.cpu.loops import Fetch, Node, Put, fetch
from einsmith.codegen.cpu.nests import Nests
from einsmith.codegen.cpu.proofs import is_implied
from einsmith.ir.build import all_of, apply, cast, const, minimum, select
from einsmith.ir.dtypes import INT32, DType
from einsmith.ir.expr import Apply, Expr, Size, as_expr
from einsmith.ir.linear import known_factor
from einsmith.ir.walk import rewrite, substitute
from einsmith.lower.tile import TileDim


def lengthened(value: Expr, k: TileDim, longer: TileDim) -> Expr:
    """`value` over `longer`, and zero past the end of `k`."""
    if longer.extent == k.extent:
        return substitute(value, {k: longer})
    inside = apply("lt", longer, k.extent)

    def guarded(node: Expr) -> Expr | None:
        if isinstance(node, Fetch) and k in node.free:
            return node.rebuilt((node.offset, all_of([node.mask, inside])))
        return None

    return select(inside, substitute(rewrite(value, guarded), {k: longer}), const(0, value.dtype))


def whole_words(value: Expr, k: TileDim, word: TileDim, ends: dict[TileDim, Size]) -> Fetch | None:
    """A plain load whose terms lie in whole words, as those. They are zero past the end of `k`."""
    each, depth = 4 // value.dtype.itemsize, minimum(ends[k], k.extent)
    if not isinstance(value, Fetch) or value.array.size or not value.offset.is_index:
        return None
    is_even = all(known_factor(end) % each == 0 for end in _choices(depth))
    first, *others = (substitute(value.offset, {k: word * each + at}) for at in range(each))
    are_neighbours = all(other - first == at for at, other in enumerate(others, 1))
    if not (is_even and are_neighbours and known_factor(first) % each == 0):
        return None
    if value.array.alignment < 4 or not is_implied(value.mask, ends):
        return None
    array = replace(value.array, name=f"((const int32_t *){value.array.name})", dtype=INT32)
    rows = (apply("lt", dim, end) for dim, end in ends.items() if dim is not k)
    inside = all_of([*rows, apply("lt", word * each, depth)])
    return Fetch(array, as_expr(first // each), inside, const(0, INT32))


def _choices(size: Size) -> list[Size]:
    match size:
        case Apply("min", sides):
            return [each for side in sides for each in _choices(side)]
    return [size]


def as_words(
    value: Expr,
    other: TileDim,
    k: TileDim,
    word: TileDim,
    ends: tuple[Size, Size],
    rows: int,
    nests: Nests,
) -> tuple[tuple[Node, ...], Fetch]:
    """Copies `value` with `k` contiguous, and gives the copy as words over `other` and `word`."""
    dtype, terms = value.dtype, k.extent // word.extent
    place = nests.storage.padded("words", INT32, (other, word), (rows, word.extent))
    view = replace(place.array, name=f"(({scalar_type(dtype)} *){place.array.name})", dtype=dtype)
    mask = all_of([apply("lt", other, ends[0]), apply("lt", k, ends[1] * terms)])
    offset = other * (place.strides[0] * terms) + k
    assert isinstance(offset, Expr)
    copy = nests.elementwise(Put(view, offset, value, mask=mask), (other, k), spill=True)
    return copy, fetch(place.array, place.offset)


def interleaved(value: Expr, k: TileDim, word: TileDim) -> Expr:
    """Each word from its terms, for an operand that is contiguous along another dim."""
    terms, bits = k.extent // word.extent, unsigned(value.dtype)
    total: Expr | None = None
    for term in range(terms):
        part = Apply("bitcast", (substitute(value, {k: word * terms + term}),), bits)
        moved = apply("shl", cast(part, INT32), const(term * bits.bits, INT32))
        total = apply("or", total, moved) if total else cast(part, INT32)
    assert total is not None
    return total


def offset_by_128(value: Expr) -> Expr:
    """A signed byte as an unsigned one that is greater by 128, or each of a word's."""
    if value.dtype is INT32:
        return apply("xor", value, const(0x80808080, INT32))
    return apply("xor", Apply("bitcast", (value,), DType.UINT8), const(128, DType.UINT8))
