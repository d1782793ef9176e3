"""A softmax between two products, with or without a causal mask, however it is spelt."""

from __future__ import annotations

import math
from collections.abc import Mapping

from einsmith.ir.build import apply
from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Read
from einsmith.ir.program import Statement
from einsmith.ir.walk import rewrite, substitute
from einsmith.providers.aten.terms import (
    LIBRARY_FLOATS,
    AffineNest,
    Step,
    Strided,
    Unfit,
    constant,
    factors,
    is_plain,
)
from einsmith.runtime.vendor import VendorCall

_MOST_LEVELS = 8


class _Definitions:
    """Expressions in terms of the inputs and of reductions' results."""

    def __init__(self, statements: Mapping[str, Statement]) -> None:
        self._statements = statements

    def inlined(self, value: Expr, levels: int = _MOST_LEVELS) -> Expr:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or node.checked:
                return None
            statement = self._statements.get(node.tensor.name)
            if statement is None or not is_plain(statement, None):
                return None
            _require(levels and len(statement.reads) <= 2)
            return self.inlined(_at(statement, node, {}), levels - 1)

        return rewrite(value, rule)

    def folded(self, value: Expr, combine: Combine, axis: Axis | None) -> tuple[Expr, Axis]:
        """What `value` folds over `axis`, or over an axis of its own."""
        statement = self._statements.get(value.tensor.name) if isinstance(value, Read) else None
        _require(statement and is_plain(statement, combine) and len(statement.reduced) == 1)
        assert statement is not None and isinstance(value, Read)
        (own,) = statement.reduced
        axis = axis or Axis(f"{value.tensor.name}.{own.name}", own.extent)
        _require(axis.extent == own.extent and not value.checked)
        return _at(statement, value, {own: axis}), axis


def _at(statement: Statement, read: Read, more: Mapping[Axis, Expr]) -> Expr:
    return substitute(
        statement.value, {**dict(zip(statement.axes, read.indices, strict=True)), **more}
    )


def _require(condition: object) -> None:
    if not condition:
        raise Unfit("it is not plain or causal attention")


def as_attention(
    statement: Statement, statements: Mapping[str, Statement], tf32: bool
) -> list[Step]:
    _require(is_plain(statement, None) or is_plain(statement, Combine.SUM))
    defined = _Definitions(statements)
    weights, v, keys = _weighted_values(statement, defined)
    match weights:
        case Apply("exp", (Apply("sub", (score, top)),)):
            _require(defined.inlined(defined.folded(top, Combine.MAX, keys)[0]) is score)
        case _:
            _require(False)
    mask: Expr | None = None
    match score:
        case Apply("select", (shown, inner, Const(value))) if value == -math.inf:
            mask, score = shown, inner
        case Apply("select", (hidden, Const(value), inner)) if value == -math.inf:
            mask, score = apply("not", hidden), inner
    scale, parts = _scaled(score)
    _require(len(parts) == 1)
    terms, depth = defined.folded(parts[0], Combine.SUM, None)
    inner_scale, operands = _scaled(terms)
    _require(len(operands) == 2)
    q, k = sorted(operands, key=lambda operand: keys in operand.free)
    dtype = statement.tensor.dtype
    _require(dtype in LIBRARY_FLOATS and q.dtype is k.dtype is v.dtype is dtype)
    _require(0 < scale * inner_scale < math.inf and depth in q.free & k.free)
    _require(keys not in q.free and keys in k.free)

    # Grouped queries find their keys under `//`, which `AffineNest` turns into an axis of its own.
    nest = AffineNest.of(statement.tensor, statement.axes, (), k)
    query, key, values, out = (
        Strided.of(substitute(each, nest.renaming)) for each in (q, k, v, nest.result)
    )
    _require(query and key and values and out)
    assert query and key and values and out
    width = [axis for axis in nest.axes if axis not in query.steps]
    shared = out.ordered(axis for axis in nest.axes if axis in query.steps and axis in key.steps)
    rest = out.ordered(axis for axis in nest.axes if axis not in (*width, *shared))
    rows = rest[-1:] if mask is None else [a for a in rest if mask is apply("le", keys, a)]
    grouped = [axis for axis in rest if axis not in rows]
    _require((rows or mask is None) and not set(width) & set(key.steps))
    _require(set(width) <= set(values.steps) and not set(rest) & set(values.steps))
    batch, heads = shared[:-1], shared[-1:]
    views = {
        "q": query.view(batch, heads + grouped, rows, [depth]),
        "k": key.view(batch, heads, [keys], [depth]),
        "v": values.view(batch, heads, [keys], width),
        "out": out.view(batch, heads + grouped, rows, width),
    }
    _require(all(views.values()))
    options = {"scale": scale * inner_scale, "is_causal": mask is not None, "tf32": tf32}
    found = {role: view for role, view in views.items() if view}
    return [VendorCall("scaled_dot_product_attention", found, options)]


def _weighted_values(statement: Statement, defined: _Definitions) -> tuple[Expr, Expr, Axis]:
    """The weights and values of a sum over keys, divided before or after by the weights' sum."""
    if statement.combine is None:
        parts = factors(defined.inlined(statement.value))
        sums = [part for part in parts if isinstance(part, Read)]
        _require(len(parts) == 2 and len(sums) == 1)
        terms, keys = defined.folded(sums[0], Combine.SUM, None)
        parts.remove(sums[0])
    else:
        _require(len(statement.reduced) == 1)
        terms, keys, parts = statement.value, statement.reduced[0], []
    own = factors(terms)
    _require(len(own) <= 3)
    for v in (each for each in own if isinstance(each, Read) and keys in each.free):
        try:
            others = [f for each in own if each is not v for f in factors(defined.inlined(each))]
        except Unfit:
            continue
        others = [each for each in others + parts if constant(each) != 1]
        match sorted(others, key=lambda each: keys in each.free):
            case [Apply("div", (Const(1), total)), Apply("exp") as weights]:
                _require(defined.inlined(defined.folded(total, Combine.SUM, keys)[0]) is weights)
                return weights, v, keys
    raise Unfit("it is not plain or causal attention")


def _scaled(value: Expr) -> tuple[float, list[Expr]]:
    parts = factors(value)
    numbers = {part: constant(part) for part in parts}
    scale = math.prod(number for part in parts if (number := numbers[part]) is not None)
    return scale, [part for part in parts if numbers[part] is None]
