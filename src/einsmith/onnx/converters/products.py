"""Matrix products and `Einsum`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

from einsmith.ir.expr import Combine, Size
from einsmith.onnx.context import NodeContext
from einsmith.onnx.registry import converts, implements, operator
from einsmith.onnx.values import OnnxTensor
from einsmith.ops.array import Array, call, define, require, same, where
from einsmith.ops.builder import Builder

MOST_OPERANDS = 128


def as_matrices(c: NodeContext, x: OnnxTensor, y: OnnxTensor) -> tuple[OnnxTensor, OnnxTensor]:
    require(x.ndim and y.ndim, "it takes no scalars")
    return c.unsqueeze(x, 0) if x.ndim == 1 else x, c.unsqueeze(y, 1) if y.ndim == 1 else y


def without_added_dimensions(c: NodeContext, z: OnnxTensor, x: OnnxTensor, y: OnnxTensor) -> Any:
    *batch, rows, columns = z.shape
    return c.reshape(z, [*batch, *[rows] * (x.ndim > 1), *[columns] * (y.ndim > 1)])


@converts("MatMul")
def matmul(c: NodeContext, x: OnnxTensor, y: OnnxTensor) -> Any:
    left, right = as_matrices(c, x, y)
    return without_added_dimensions(c, c.call("mm" if y.ndim < 3 else "bmm", left, right), x, y)


@operator
def scaled_sum(b: Builder, x: Array, start: Array | None, alpha: float, beta: float) -> Array:
    total = x * alpha if start is None else x * alpha + start.expand(x.shape) * beta
    return total.cast(x.dtype)


@converts("Gemm")
def gemm(
    c: NodeContext,
    x: OnnxTensor,
    y: OnnxTensor,
    start: OnnxTensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Any:
    require(x.ndim > 0 and y.ndim == 2, "its second operand is no matrix, or its first a scalar")
    x = c.move(x, -1, -2) if transA and x.ndim > 1 else x
    y = c.move(y, -1, -2) if transB else y
    start = start if beta else None
    if start and x.ndim > 1 and alpha == beta == 1:
        return c.call("addmm", start, x, y)
    product = matmul(c, x, y)
    return c.call(scaled_sum, product, start, alpha, beta) if start or alpha != 1 else product


def _labels(term: str, rank: int | None, width: int) -> list[str]:
    """The dimensions under `...` are numbered from the right. A result has all `width` of them."""
    before, dots, after = term.partition("...")
    require(all(n.isascii() and n.isalpha() for n in before + after), "its equation is malformed")
    count = width * bool(dots) if rank is None else rank - len(before + after)
    require(count >= 0 and (dots or not count), "its equation does not fit an operand's rank")
    return [*before, *map(str, range(count)[::-1]), *after]


def _contracted(b: Builder, terms: Sequence[tuple[Array, list[str]]], kept: list[str]) -> Array:
    """A dimension of size 1 broadcasts."""
    sizes: dict[str, Size] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            require(1 in (size, known) or same(size, known), "a label has two sizes")
            sizes[label] = size if known == 1 else known
    order = [*kept, *(label for label in sizes if label not in kept)]

    def term(*at: Array) -> Array:
        places = dict(zip(order, at, strict=True))
        pairs = ((x, zip(labels, x.shape, strict=True)) for x, labels in terms)
        return reduce(mul, (x[[0 if n == 1 else places[k] for k, n in own]] for x, own in pairs))

    products = define([sizes[label] for label in order], term)
    return b.sum(products, range(len(kept), len(order))) if order != kept else products


@implements("Einsum")
@operator
def einsum(b: Builder, *xs: Array, equation: str) -> Array:
    """From left to right, a pair at a time."""
    require(len(xs) <= MOST_OPERANDS, f"it has over {MOST_OPERANDS} operands")
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") == len(xs) - 1, "its equation does not have a term for each operand")
    terms = [_labels(term, x.ndim, 0) for term, x in zip(left.split(","), xs, strict=True)]
    counts = Counter(label for labels in terms for label in labels)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    width = sum(map(str.isdigit, counts))
    result = _labels(right if arrow else "..." + "".join(once), None, width)
    require(len({*result} & {*counts}) == len(result), "its result has a new or a repeated label")
    held = [(xs[0], terms[0])]
    for at in range(1, len(xs)):
        held.append((xs[at], terms[at]))
        if at < len(xs) - 1:
            later = {*result, *(label for labels in terms[at + 1 :] for label in labels)}
            kept = [*dict.fromkeys(k for _, labels in held for k in labels if k in later)]
            held = [(b.stored(_contracted(b, held, kept).cast(xs[0].dtype)), kept)]
    return _contracted(b, held, result).cast(xs[0].dtype)


@operator
def eliminate(b: Builder, x: Array, total: Array) -> tuple[Array, Array]:
    """A step of Gaussian elimination with pivoting: what is left, and the pivots' product."""
    *batch, size, _ = x.shape
    column = x.view((*batch, size), lambda *at: (*at, 0))
    row = call("clamp", b.reduce(Combine.ARGMAX, abs(column), -1), 0, size - 1)
    pivot = b.stored(define(batch, lambda *at: column[*at, row[at]]))

    def left(*indices: Array) -> Array:
        *at, i, j = indices
        own = where(i + 1 == row[at], 0, i + 1)
        factor = where(pivot[at] == 0, 0, x[*at, own, 0] / pivot[at])
        return x[*at, own, j + 1] - factor * x[*at, row[at], j + 1]

    return define((*batch, size - 1, size - 1), left), total * where(row == 0, pivot, -pivot)


@converts("Det")
def determinant(c: NodeContext, x: OnnxTensor) -> Any:
    require(x.ndim > 1 and c.holds("eq", *x.shape[-2:]), "it takes square matrices")
    rest = c.call("_to_copy", x, x.dtype.computed)
    total = c.full(x.shape[:-2], 1, rest)
    for _ in range(c.steps(x.shape[-1])):
        rest, total = c.call(eliminate, rest, total)
    return c.call("_to_copy", total, x.dtype)
