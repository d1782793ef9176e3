"""Products of matrices and vectors."""

from __future__ import annotations

import math

from einsmith.ir.dtypes import BOOL, INT32, DType
from einsmith.ops.array import Array, Operand, as_array, call, full, require, same, where
from einsmith.ops.builder import Builder
from einsmith.ops.registry import lowers
from einsmith.ops.scalars import require_nonzero
from einsmith.ops.types import promoted
from einsmith.ops.views import transpose, unsqueeze


def matmul(b: Builder, x: Array, y: Array, wide: DType | None = None) -> Array:
    """Over the last two dimensions, in the type of its sum, or else in `wide`."""
    require(x.dtype is y.dtype and x.dtype is not BOOL, "a product takes numbers of one type")
    require(same(x.shape[-1], y.shape[-2]), "the inner sizes differ")
    x, y = (x.to(wide), y.to(wide)) if wide else (x, y)
    return b.sum(unsqueeze(x, -2) * unsqueeze(transpose(y, -1, -2), -3), -1)


def _scaled(x: Array, factor: Operand) -> Array:
    if isinstance(factor, int | float) and factor == 1:
        return x
    return (x * _factor(factor, x.dtype)).cast(x.dtype)


def _factor(factor: Operand, dtype: DType) -> Array:
    return as_array(factor) if dtype.is_float else as_array(factor).cast(dtype)


def _added(start: Array, product: Array, beta: Operand, alpha: Operand, dtype: DType) -> Array:
    """A `beta` of 0 hides NaN too."""
    start = _scaled(start.to(product.dtype).expand(product.shape), beta)
    if not isinstance(beta, int | float) or beta != 1:
        start = where(_factor(beta, product.dtype) == 0, full((), 0, start.dtype), start)
    return (_scaled(product, alpha) + start).cast(dtype)


def _require_product(b: Builder, alpha: Operand, dtype: DType) -> None:
    if dtype.is_float:
        require_nonzero(b, alpha, dtype, "alpha is 0, which hides NaN in some of ATen's products")


def _wide(x: Array, dtype: DType | None) -> DType | None:
    wanted = dtype or x.dtype
    return None if wanted is x.dtype else wanted


@lowers("mm", "bmm", "mm.dtype", "bmm.dtype")
def mm(b: Builder, x: Array, y: Array, dtype: DType | None = None) -> Array:
    return matmul(b, x, y, _wide(x, dtype)).cast(dtype or x.dtype)


@lowers("addmm", "baddbmm", "addmm.dtype", "baddbmm.dtype")
def addmm(
    b: Builder,
    start: Array,
    x: Array,
    y: Array,
    dtype: DType | None = None,
    *,
    beta: Operand = 1,
    alpha: Operand = 1,
) -> Array:
    result = dtype or x.dtype
    require(start.dtype in (x.dtype, result), "a product takes numbers of one type")
    _require_product(b, alpha, result)
    return _added(start, matmul(b, x, y, _wide(x, dtype)), beta, alpha, result)


@lowers("_addmm_activation")
def addmm_activation(
    b: Builder,
    start: Array,
    x: Array,
    y: Array,
    *,
    beta: Operand = 1,
    alpha: Operand = 1,
    use_gelu: bool = False,
) -> Array:
    z = addmm(b, start, x, y, beta=beta, alpha=alpha)
    if not use_gelu:
        return call("relu", z)
    if b.device == "cpu":
        return z * 0.5 * (call("erf", z * math.sqrt(0.5)) + 1)
    return z * call("sigmoid", (z + z * z * z * 0.044715) * (2 * math.sqrt(2 / math.pi)))


@lowers("addbmm")
def addbmm(
    b: Builder, start: Array, x: Array, y: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    require(start.dtype is x.dtype is y.dtype is not BOOL, "a product takes numbers of one type")
    _require_product(b, alpha, x.dtype)
    terms = unsqueeze(x, 2) * unsqueeze(transpose(y, 1, 2), 1)
    return _added(start, b.sum(terms, (0, 3)), beta, alpha, x.dtype)


@lowers("mv")
def mv(b: Builder, x: Array, y: Array) -> Array:
    require(x.dtype is y.dtype is not BOOL, "a product takes numbers of one type")
    require(same(x.shape[-1], y.shape[0]), "the inner sizes differ")
    return b.sum(x * y, -1).cast(x.dtype)


@lowers("dot", "vdot")
def dot(b: Builder, x: Array, y: Array) -> Array:
    require(x.ndim == y.ndim == 1, "a dot product takes vectors")
    return mv(b, x, y)


@lowers("addmv")
def addmv(
    b: Builder, start: Array, x: Array, y: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    require(start.dtype is x.dtype, "a product takes numbers of one type")
    _require_product(b, alpha, x.dtype)
    return _added(start, mv(b, x, y), beta, alpha, x.dtype)


@lowers("addr")
def addr(
    b: Builder, start: Array, x: Array, y: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    start, x, y = promoted(b, start, x, y)
    return _added(start, unsqueeze(x, 1) * y, beta, alpha, x.dtype)


@lowers("_int_mm")
def int_mm(b: Builder, x: Array, y: Array) -> Array:
    return matmul(b, x.to(INT32), y.to(INT32))
