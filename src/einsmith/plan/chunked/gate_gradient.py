"""The inner product of two states that run opposite ways, which is a gate's gradient.

    G[T] +=! behind[T, K, V] * ahead[T - 1, K, V]

Within a run of steps, `ahead` is its entry state F plus the outer products k[J] v[J] before T, and
`behind` is its entry state R plus the outer products q[I] d[I] from T on. So G has four kinds of
term: <F, R>, q[I] F d[I], k[J] R v[J] and (k[J] . q[I]) (v[J] . d[I]). Matrix products give those,
and recurrences over the run weigh them by the gates between their steps and T. Nothing is divided,
and nothing is a difference of long sums, so the error does not grow with the length.
"""

from __future__ import annotations

from collections.abc import Callable

from einsmith.ir.build import apply, cast, const, select
from einsmith.ir.expr import Axis, Expr, Read, Size
from einsmith.ir.program import Statement
from einsmith.ir.walk import substitute
from einsmith.plan.chunked.form import ENTRY_STEPS, ChunkedForm, gated
from einsmith.plan.chunked.kernels import Replacement
from einsmith.plan.chunked.terms import product_of


def paired_states(
    out: Replacement,
    stem: str,
    batch: tuple[Axis, ...],
    forms: tuple[ChunkedForm, ChunkedForm],
    entries: tuple[Expr, Expr],
) -> Expr:
    """G, over `batch` and the time. The forward state comes first, and both have the same axes."""
    (ahead, behind), dtype = forms, forms[0].dtype
    time, run, depth, width = ahead.time, ahead.entries, ahead.depth, ahead.width
    i, j, t = (Axis(f"{time.name} {role}", ENTRY_STEPS) for role in ("later", "earlier", "own"))
    outer, zero, one = (*batch, run), const(0, dtype), const(1, dtype)
    is_narrow = any(each.dtype.is_narrow_float for each in entries)
    narrow = min((each.dtype for each in entries), key=lambda each: each.bits)

    def at(value: Expr, place: Size, fill: Expr = zero) -> Expr:
        step = run * ENTRY_STEPS + place
        return select(apply("lt", step, time.extent), substitute(value, {time: step}), fill)

    def summed(role: str, axes: tuple[Axis, ...], over: Axis, *sides: Expr) -> Read:
        rounded = (cast(each, narrow) if is_narrow else each for each in sides)
        return out.define(stem, role, (*outer, *axes), product_of(rounded, dtype), (over,))

    def through(role: str, state: Expr, form: ChunkedForm, place: Axis) -> Read:
        half = summed(f"{role} rows", (place, width), depth, at(form.key, place), state)
        term = product_of([half, at(form.value, place)], dtype)
        return out.define(stem, role, (*outer, place), term, (width,))

    def stepped(role: str, axes: tuple[Axis, ...], lag: int, value: Callable[[Expr], Expr]) -> Read:
        read = out.tensor(stem, role, (*outer, t, *axes), dtype)
        old = substitute(read, {t: t - lag})
        out.statements.append(Statement(read.tensor, (*outer, t, *axes), value(old)))
        return read

    def forwards(role: str, axes: tuple[Axis, ...], first: Expr, source: Expr) -> Read:
        gate = at(ahead.gate, t - 1, one)
        term = substitute(apply("mul", at(ahead.weight, j), source), {j: t - 1})
        return stepped(
            role,
            axes,
            1,
            lambda old: select(apply("lt", 0, t), apply("add", gated(gate, old), term), first),
        )

    keys = summed("keys", (j, i), depth, at(ahead.key, j), at(behind.key, i))
    values = summed("values", (j, i), width, at(ahead.value, j), at(behind.value, i))
    pairs = out.define(stem, "pairs", (*outer, j, i), apply("mul", keys, values))
    from_ahead = through("from ahead", entries[0], behind, i)
    from_behind = through("from behind", entries[1], ahead, j)
    both = out.define(stem, "entries", outer, product_of(entries, dtype), (depth, width))

    gate, is_inside = at(behind.gate, t, one), apply("lt", t + 1, ENTRY_STEPS)
    to_end = stepped("to end", (), -1, lambda old: gated(gate, select(is_inside, old, one)))
    to_step = stepped(
        "to step",
        (i,),
        -1,
        lambda old: select(
            apply("lt", t, i), gated(gate, select(is_inside, old, one)), at(behind.weight, i)
        ),
    )
    beyond = forwards("beyond", (), both, from_behind)
    within = forwards("within", (i,), from_ahead, pairs)
    counts = apply("and", apply("le", t, i), apply("lt", run * ENTRY_STEPS + i, time.extent))
    term = select(counts, apply("mul", to_step, within), zero)
    near = out.define(stem, "near", (*outer, t), term, (i,))
    total = apply("add", near, apply("mul", to_end, beyond))
    return substitute(total, {run: time // ENTRY_STEPS, t: time % ENTRY_STEPS})
