"""Prologue fusion: which pointwise producers a matrix product may compute as it loads them.

h[M, K] = gelu(x[M, K]); y[M, N] +=! h[M, K] * w[K, N]      h is stored, unless N is small
v[K, N] = q[K, N].cast(float16); y[M, N] +=! x[M, K] * v[K, N]      v is not: q is narrower
"""

from __future__ import annotations

from einsmith.ir.expr import Apply, Expr, Fold, Read, as_expr
from einsmith.ir.program import Statement
from einsmith.ir.walk import find
from einsmith.plan.algebra import factors, guarded, unpinned
from einsmith.plan.cost import loaded_bytes, operations, size_in_bytes
from einsmith.plan.group import elements, points

_MANY_USES = 256
"""An element that is used this often is loaded by several tiles, each of which would compute it."""
_SOME_USES = 32
"""From here on a product runs on the matrix unit, whose pipeline a computed operand stalls."""
_SMALLER, _LARGER = 0.75, 1.5
_LARGEST_TABLE, _TABLE_USES, _FEW_OPERATIONS = 1 << 20, 32, 8


def is_worth_storing(operand: Statement, value: Expr, product: Statement, is_shared: bool) -> bool:
    """`value` is the operand as the product reads it, with its own producers fused in.

    Stored, it is loaded as fast as the device can, and the kernel before may write it.
    `is_shared` says that another product reads it too, as both gradients of a layer read one.
    """
    tensor = operand.tensor
    uses = points((*product.axes, *product.reduced)) / elements(tensor)
    growth = loaded_bytes(find(Read, value)) / max(size_in_bytes(tensor), 1)
    least = _SOME_USES if is_shared and growth >= _LARGER else _MANY_USES
    if uses >= least and not find(Fold, value) and _is_gathered_in_groups(value, product):
        return True
    if uses < least or growth <= _SMALLER or find(Fold, value):
        return False
    match [each.value for each in factors(guarded(value, 0)[1]) if each.value.free]:
        case [only] if isinstance(read := unpinned(guarded(only, 0)[1]), Read):
            is_view = all(index.is_index for index in read.indices)
            is_irregular = any(_divides(own) for own in product.reads if own.tensor == tensor)
            return not is_view or (_divides(read) and not is_irregular)
    return True


def is_term_worth_storing(term: Statement, value: Expr, scores: int) -> bool:
    """Whether a small table, which many heads or samples share, takes a gather or much work."""
    size = elements(term.tensor)
    if not term.tensor.dtype.is_float or size > _LARGEST_TABLE or find(Fold, value):
        return False
    gathers = any(not index.is_index for read in find(Read, value) for index in read.indices)
    return scores >= _TABLE_USES * size and (gathers or operations(value) > _FEW_OPERATIONS)


def _is_gathered_in_groups(value: Expr, product: Statement) -> bool:
    """Stored, rows that a grouped product would gather are a box for each of its tiles."""
    is_grouped = any(find(Read, *read.indices) for read in product.reads)
    matrices = (read.indices for read in find(Read, value) if len(read.indices) > 1)
    return is_grouped and any(not at[0].is_index and at[-1].is_index for at in matrices)


def _divides(read: Read) -> bool:
    address = as_expr(read.tensor.offset(read.indices))
    return any(node.name in ("floordiv", "mod") for node in find(Apply, address))
