"""Index narrowing: int64 indices become int32 where they fit, since such vectors are cheaper."""

from __future__ import annotations

from einsmith.codegen.cpu.loops import slot_of
from einsmith.ir.build import cast, maximum, minimum
from einsmith.ir.dtypes import BOOL, INT32, INT64
from einsmith.ir.expr import Apply, Const, Expr, as_expr
from einsmith.ir.linear import Linear, bounds, slope
from einsmith.ir.operations import COMPARISONS
from einsmith.ir.walk import substitute, walk

_NARROWED = {"add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "select"} | COMPARISONS


def narrowed(root: Expr, done: dict[Expr, Expr]) -> Expr:
    """`root` with its vectors of indices in 32 bits, wherever their ranges allow."""

    def opaque(node: Expr) -> bool:
        return node in done or not isinstance(node, Apply) or slot_of(node) is None

    for node in walk(root, stop=opaque):
        if opaque(node) or not isinstance(node, Apply):
            done.setdefault(node, node)
            continue
        args = tuple(done[arg] for arg in node.args)
        result: Expr = Apply(node.name, args, node.dtype)
        numbers = [arg for arg in (*node.args, node) if arg.dtype is not BOOL]
        indices = node.args[-1].dtype is INT64
        if indices and node.name == "cast" and fits_int32(node.args[0]):
            result = Apply("cast", (low_half(args[0]),), node.dtype)
        elif indices and node.name in _NARROWED and all(map(fits_int32, numbers)):
            halves = tuple(arg if arg.dtype is BOOL else low_half(arg) for arg in args)
            result = Apply(node.name, halves, BOOL if node.dtype is BOOL else INT32)
            result = result if node.dtype is BOOL else Apply("cast", (result,), INT64)
        elif indices and node.name in ("lt", "le"):
            result = _clamped(node) or result
        done[node] = done[result] = result
    return done[root]


def fits_int32(value: Expr) -> bool:
    low, high = bounds(value)
    return INT32.limits[0] < low and high < INT32.limits[1]


def low_half(value: Expr) -> Expr:
    """An int64 as an int32, in a node that the simplifier has not seen and so cannot undo."""
    match value:
        case Const():
            return cast(value, INT32)
        case Apply("cast", (inner,)) if inner.dtype.is_integer and inner.dtype.bits <= 32:
            return inner if inner.dtype is INT32 else Apply("cast", (inner,), INT32)
    return Apply("cast", (value,), INT32)


def _clamped(test: Apply) -> Expr | None:
    """A comparison of large indices in 32 bits: only the gap between its sides matters."""
    slot = slot_of(test)
    left, right = (Linear.of(arg) for arg in test.args)
    if slot is None or not (left.never_wraps() and right.never_wraps()):
        return None
    gap = (right - left).expr()
    step = slope(gap, slot)
    if not isinstance(step, int) or abs(step) > 2**20 or not (right - left).never_wraps():
        return None
    room = as_expr(maximum(minimum(substitute(gap, {slot: 0}), 2**30), -(2**30)))
    moved = Apply("mul", (low_half(slot), Const(-step, INT32)), INT32)
    return Apply(test.name, (moved, Apply("cast", (room,), INT32)), BOOL)
