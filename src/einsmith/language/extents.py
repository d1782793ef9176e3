"""Extent inference: each axis's range, from `where`, from its lone uses, or from its reads."""

from __future__ import annotations

from functools import reduce

from einsmith.errors import Error, ShapeError
from einsmith.ir.build import all_of, apply, maximum, minimum
from einsmith.ir.expr import Apply, Axis, Const, Expr, Size, Sym, as_expr, as_size
from einsmith.ir.linear import Linear, slope
from einsmith.ir.walk import find, hint, substitute
from einsmith.language.bounds import Inside, Outside, check_index
from einsmith.language.ellipsis import ELLIPSIS
from einsmith.language.expressions import NamedAxis, Typer, TypingContext
from einsmith.language.ragged_axes import ragged_axis
from einsmith.language.range_clauses import names_in, owners_of
from einsmith.language.scope import IndexUse, Scope
from einsmith.language.sizes import Assumptions, extremes
from einsmith.language.syntax import Call, Clause, Extent, Node, Number, descend

_FAR = 2**40
"""An extent that stands for no limit."""


def infer_loops(context: TypingContext, scope: Scope) -> dict[str, NamedAxis]:
    lone = [n for n in scope.lone if n not in scope.clauses and not scope.follows_range(n)]
    agreed = {name: _agreed(context, name, scope.lone[name]) for name in lone}
    loops = {name: _plain(name, context.assumptions.resolve(agreed[name])) for name in lone}
    while unknown := [name for name in scope.axes if name not in loops]:
        found = {
            name: _from_clause(context.typer(loops), clause, name in scope.kept)
            for name, clause in scope.clauses.items()
            if name not in loops and _measured(*clause.limits) <= set(loops)
        } or {
            name: _plain(name, extent)
            for name in scope.limiting
            if name not in loops and (extent := _largest(context, scope, loops, name)) is not None
        }
        if not found:
            if plain := [n for n in unknown if n not in scope.ranges or n in scope.clauses]:
                raise _unbounded(context, scope, plain)
            break
        loops |= found
    for name in scope.ranges:
        # While a recurrence's shapes are sought, a scope may lack some of the axes.
        if name in scope.axes and owners_of(name, scope.ranges, scope.every_axis) <= set(loops):
            loops[name] = ragged_axis(context, scope, loops, name)
    return {name: loops[name] for name in scope.axes if name in loops}


def _plain(name: str, extent: Size) -> NamedAxis:
    axis = Axis(name, extent)
    return NamedAxis(axis, axis)


def _measured(*roots: Node) -> set[str]:
    """The axes whose `.val()` is taken."""
    return {node.axis for node in descend(*roots) if isinstance(node, Extent)}


def _agreed(context: TypingContext, name: str, uses: list[IndexUse]) -> Size:
    """The size of the dimensions that an axis indexes alone."""
    first = uses[0]
    extent = context.size(first.element.tensor, first.dim)
    for use in uses[1:]:
        size = context.size(use.element.tensor, use.dim)
        if not context.assumptions.equate(extent, size):
            if context.is_antares:
                continue  # The first use decides, and the others need only stay in bounds.
            is_named = context.source.quote(use.index.span) != ELLIPSIS
            axis = f"the axis `{name}`" if is_named else "an axis of `...`"
            message = (
                f"{axis} has extent {hint(extent)} in dimension {first.dim} of "
                f"`{first.element.tensor}`, but {hint(size)} in dimension {use.dim} of "
                f"`{use.element.tensor}`"
            )
            advice = "Check the arguments' shapes and order"
            advice += f", or choose with `where {name} in ...`." if is_named else "."
            if 1 in (hint(extent), hint(size)):
                advice += " Nothing is broadcast: index a dimension of size 1 with 0."
            raise context.source.error(use.index.span, message, advice, ShapeError)
        extent = size if isinstance(size, int) else extent
    return extent


def _from_clause(typer: Typer, clause: Clause, is_kept: bool) -> NamedAxis:
    source, name = typer.context.source, clause.axis.name
    match clause.limits:
        case (Call(span, "-", (Number(_, size),)),) if size:
            raise source.error(span, "an extent cannot be negative", "Use 0 or more.")
    limits = [_limit(typer, node) for node in clause.limits]
    for node, limit in zip(clause.limits, limits, strict=True):
        if abs(hint(limit)) >= 2**62:
            raise source.error(node.span, "this extent is too large", "Keep it under 2**62.")
    start, stop = (0, limits[0]) if len(limits) == 1 else limits[:2]
    step = typer.context.assumptions.pin(limits[2]) if len(limits) == 3 else 1
    if step == 0 or (step < 0 and is_kept):
        message = f"the step of `{name}` cannot be {step}"
        raise source.error(clause.limits[2].span, message, "Use a positive step.")
    if not is_kept:
        length = stop - start if step > 0 else start - stop
        axis = Axis(name, maximum((length + abs(step) - 1) // abs(step), 0))
        return NamedAxis(axis, as_expr(start + axis * step))
    if hint(start) < 0:
        message = f"the output axis `{name}` cannot start at {hint(start)}"
        advice = "Start it at 0 or more, and move the offset into the reads."
        raise source.error(clause.limits[0].span, message, advice, ShapeError)
    typer.context.assumptions.assume(apply("le", 0, start))
    axis = Axis(name, maximum(stop, 0))
    on_step = apply("eq", (axis - start) % step, 0)
    return NamedAxis(axis, axis, all_of([apply("le", start, axis), on_step]))


def _limit(typer: Typer, node: Node) -> Size:
    limit = typer.integer(node, "an extent")
    if not limit.is_index:
        # Worked out through floats, it has no formula in symbols: it holds for these sizes only.
        for symbol in find(Sym, limit):
            typer.context.assumptions.pin(symbol)
        limit = typer.integer(node, "an extent")
    if not limit.is_index:
        advice = "Work it out with integer arithmetic, such as `//`."
        raise typer.context.source.error(node.span, "this extent is not a plain integer", advice)
    return as_size(limit)


def _largest(
    context: TypingContext, scope: Scope, loops: dict[str, NamedAxis], name: str
) -> Size | None:
    """The extent that the indices allow in which `name` is the only axis not yet known."""
    unknown = set(scope.axes) - set(loops)
    trial = _plain(name, _FAR)
    typer = context.typer({**loops, name: trial})
    limits = []
    for use in scope.limiting[name]:
        if names_in(use.index) & unknown == {name} and not _measured(use.index) & unknown:
            index = typer.integer(use.index, "an index")
            size = context.size(use.element.tensor, use.dim)
            members = [loop.member for loop in loops.values() if loop.axis in index.free]
            limit = _solve(context.assumptions, index, size, trial.axis, all_of(members))
            limits += [] if limit is None else [limit]
    return maximum(reduce(minimum, limits), 0) if limits else None


def _solve(
    assumptions: Assumptions, index: Expr, size: Size, axis: Axis, member: Expr
) -> Size | None:
    """How many values of `axis` keep `index` within `size`; None if it sets no limit."""
    if axis not in index.free:
        return None
    has_formula = Linear.of(index).never_wraps() or isinstance(slope(index, axis), Expr)
    if has_formula and isinstance(member, Const):
        rising = _count_up_to(assumptions, index, size - 1, axis)
        falling = _count_up_to(assumptions, -index, 0, axis) if rising is None else None
        if rising is not None or falling is not None:
            return falling if rising is None else rising
    return _search(assumptions, index, size, axis, member)


def _count_up_to(assumptions: Assumptions, index: Size, limit: Size, axis: Axis) -> Size | None:
    """How many values of `axis` keep a rising `index` at or under `limit`, as a formula."""
    step = slope(index, axis)
    if step is not None:
        if not (isinstance(step, int) or (step.is_index and not step.free)) or hint(step) <= 0:
            return None
        rest = substitute(as_expr(index), {axis: 0})
        if not _is_exact(rest):
            return None
        assumptions.assume(apply("lt", 0, step))
        return (limit - extremes(rest)[1]) // step + 1
    form = Linear.of(index)
    moving = [(term, factor) for term, factor in form.terms.items() if axis in term.free]
    match moving:
        case [(Apply("floordiv", (inner, Const(int(divisor)))) as term, factor)] if divisor > 0:
            rest = (form - Linear({term: factor})).expr()
            if rest.free & inner.free or not _is_exact(rest):
                return None
            room = (limit - extremes(rest)[1]) // abs(factor)
            if factor > 0:
                return _count_up_to(assumptions, inner, room * divisor + divisor - 1, axis)
            return _count_up_to(assumptions, -inner, room * divisor, axis)
    return None


def _is_exact(index: Expr) -> bool:
    """Whether `extremes` is reached: each axis stands once, in a sum or under a division."""
    terms = [term for term in Linear.of(index).terms if term.free or not term.is_index]
    if sum(len(term.free) for term in terms) != len(index.free):
        return False
    return all(
        isinstance(term, Axis)
        or (isinstance(term, Apply) and term.name == "floordiv" and _is_exact(term.args[0]))
        for term in terms
    )


def _search(
    assumptions: Assumptions, index: Expr, size: Size, axis: Axis, member: Expr
) -> int | None:
    """Bisects for an index that no formula inverts. The result holds for these sizes only."""
    if check_index(index, size, [member]) == Inside():
        return None
    others = (index.free | member.free) - {axis}
    fixed: dict[Expr, Size] = {
        each: Axis(each.name, assumptions.pin(each.extent)) for each in others
    }
    fixed |= {sym: assumptions.pin(sym) for sym in find(Sym, index, member)}
    size, member = assumptions.pin(size), substitute(member, fixed)

    def verdict(extent: int) -> Inside | Outside | None:
        narrowed = substitute(index, {**fixed, axis: Axis(axis.name, extent)})
        return check_index(narrowed, size, [member])

    low, high = 0, 1
    while verdict(high) == Inside():
        low, high = high, high * 2
        if high > _FAR:
            return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if verdict(middle) == Inside() else (low, middle)
    if verdict(high) is None:
        return None
    # Where even the first read is outside, one value lets the bounds check say so.
    return low or min(size, 1)


def _unbounded(context: TypingContext, scope: Scope, unknown: list[str]) -> Error:
    source = context.source
    for name in unknown:
        for use in scope.limiting.get(name, ()):
            both = [each for each in unknown if each in names_in(use.index)]
            if len(both) > 1:
                message = f"this index has two axes of unknown extent, `{both[0]}` and `{both[1]}`"
                advice = f"Give one an extent, as in `where {both[1]} in 3`."
                return source.error(use.index.span, message, advice)
    name = next((name for name in unknown if name in scope.limiting), unknown[0])
    if name in scope.clauses:
        message = f"the extent of `{name}` depends on itself"
        advice = "Give it in `where` by a number or a tensor's shape."
        return source.error(scope.clauses[name].axis.span, message, advice)
    advice = f"Give it one, as in `where {name} in 8`. Guarded and padded reads set no limit."
    if scope.assignment.is_scatter:
        advice += " If it is a scalar argument, list it in `inputs`."
    return source.error(scope.axes[name].span, f"the axis `{name}` has no extent", advice)
