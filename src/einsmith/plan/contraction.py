"""Pattern matching for tensor contractions: sorts a sum of products' axes into a GEMM's.

y[B, M, N] +=! a[B, M, K] * b[B, K, N]   ->   rows M, cols N, depth K, batch B
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

from einsmith.ir.build import all_of, const, select
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Axis, Combine, Expr, Fold
from einsmith.plan.algebra import Factor, factors, guarded, multiply
from einsmith.plan.block_scales import without_block_scales
from einsmith.plan.group import Group, points

_MOST_FACTORS = 8


@dataclass(frozen=True)
class Product:
    """A fold that sums `a * b`, times any `scale`."""

    fold: Fold
    a: Expr
    b: Expr
    scale: Expr | None = None
    """It is constant over blocks of the sum, and multiplies each block's part."""

    def swapped(self) -> Product:
        return replace(self, a=self.b, b=self.a)


@dataclass(frozen=True)
class Contraction:
    """Products that share a kernel. No `b` depends on `rows`, and no `a` on `cols`."""

    products: tuple[Product, ...]
    rows: tuple[Axis, ...]
    cols: tuple[Axis, ...]

    @property
    def scales(self) -> list[Expr]:
        return [each.scale for each in self.products if each.scale]

    @property
    def depth(self) -> tuple[Axis, ...]:
        """The summed axes that an instruction may take: those along which no scale varies."""
        summed = self.products[0].fold.axes
        return tuple(a for a in summed if not any(a in scale.free for scale in self.scales))

    def swapped(self) -> Contraction:
        return Contraction(tuple(each.swapped() for each in self.products), self.cols, self.rows)


def product_along(fold: Fold, only_b: frozenset[Axis]) -> Product | None:
    """The fold as `a * b`, where `b` is the factors that depend on one of `only_b`."""
    parts = _factors(fold)
    product = _product(fold, parts, [not part.value.free.isdisjoint(only_b) for part in parts])
    # A guard around the whole term may have brought one of those axes into `a`.
    return product if product and product.a.free.isdisjoint(only_b) else None


def _factors(fold: Fold) -> list[Factor]:
    if fold.combine is not Combine.SUM or fold.dtype is BOOL:
        return []
    return factors(guarded(fold.body, 0)[1], _spans_operands)


def _spans_operands(product: Expr) -> bool:
    """Whether a product mixes operands. If not, it is one operand with scales, kept whole."""
    return all(part.value.free != product.free for part in factors(product))


def _product(fold: Fold, parts: list[Factor], in_b: list[bool]) -> Product | None:
    if all(in_b) or not any(in_b):
        return None
    sides = [
        multiply((part for part, side in zip(parts, in_b, strict=True) if side is own), fold.dtype)
        for own in (False, True)
    ]
    # A guard around the whole term goes on both sides: 0 times an infinity would not be 0.
    guard = all_of(guarded(fold.body, 0)[0])
    a, b = (select(guard, side, const(0, fold.dtype)) for side in sides)
    return Product(fold, a, b)


def _scaled_product(fold: Fold) -> Product | None:
    found = without_block_scales(fold)
    product = _best_product(found[0]) if found else None
    return replace(product, fold=fold, scale=found[1]) if found and product else None


def _best_product(fold: Fold) -> Product | None:
    parts = _factors(fold)
    if not 2 <= len(parts) <= _MOST_FACTORS:
        return None

    def reuse(product: Product) -> tuple[int, int]:
        rows, cols = points(fold.free - product.b.free), points(fold.free - product.a.free)
        return min(rows, cols), rows * cols

    choices = itertools.product((False, True), repeat=len(parts) - 1)
    products = (_product(fold, parts, [False, *choice]) for choice in choices)
    return max(filter(None, products), key=reuse, default=None)


@lru_cache(maxsize=256)
def contraction(group: Group) -> Contraction | None:
    if group.kind != "reduce" or not group.is_single_pass:
        return None
    found: Contraction | None = Contraction((), group.axes, group.axes)
    for fold in group.folds:
        product = _scaled_product(fold) or _best_product(fold)
        if found is None or product is None:
            return None
        found = _extended(found, product) or _extended(found, product.swapped())
    return None if found and found.scales and not found.depth else found


def _extended(known: Contraction, product: Product) -> Contraction | None:
    rows = tuple(a for a in known.rows if a in product.a.free and a not in product.b.free)
    cols = tuple(a for a in known.cols if a in product.b.free and a not in product.a.free)
    return Contraction((*known.products, product), rows, cols) if rows and cols else None


@lru_cache(maxsize=256)
def matrix_vector(group: Group) -> Contraction | None:
    """Products of matrices with vectors, as a contraction that has no columns."""
    if group.kind != "reduce" or not group.is_single_pass:
        return None
    products, rows = [], group.axes
    for fold in group.folds:
        if (product := _best_product(fold)) is None:
            return None
        product = product.swapped() if product.a.free < product.b.free else product
        if product.b.free.isdisjoint(fold.axes) or not product.b.free < product.a.free:
            return None
        products.append(product)
        rows = tuple(a for a in rows if a in product.a.free and a not in product.b.free)
    return Contraction(tuple(products), rows, ()) if rows and products else None


def oriented(group: Group, rows: tuple[Axis, ...]) -> Contraction | None:
    """The group's contraction, transposed if need be so that `rows` are among its rows."""
    found = contraction(group) or matrix_vector(group)
    return found and (found if set(rows) <= set(found.rows) else found.swapped())
