"""A stable merge sort of long rows, as two programs with run-time sizes.

The first ranks short runs by counting. The second merges each pair of runs, and is called until one
is left. In it, every element finds its own source by binary search, so it is a map on any target.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import torch

from einsmith.api.op import Op, op
from einsmith.ops.ordering import search_steps

_RUN = 64
_NEAR_STEPS = 4
"""One place in `2**_NEAR_STEPS` searches its whole run. The others start from what it found."""


def _precedes(descending: bool, x: str, y: str) -> str:
    x, y = (y, x) if descending else (x, y)
    return f"({x} < {y} or isnan({y}) and not isnan({x}))"


@cache
def _first_runs(descending: bool) -> Op:
    precedes, ours, theirs = partial(_precedes, descending), "key[B, T, I]", "key[B, T, J]"
    text = f"""
        key[B, T, I] = x[B, T * {_RUN} + I].pad(0)
            where T in (x.shape[1] + {_RUN - 1}) // {_RUN}, I in {_RUN}
        rank[B, T, I] +=! (
            (T * {_RUN} + I >= x.shape[1] or not {precedes(ours, theirs)}) if J < I
            else (T * {_RUN} + J < x.shape[1] and {precedes(theirs, ours)})
        ).cast('int32')
        source[B, T, I] +=! (J if rank[B, T, J] == I else 0).cast('int32') where I in {_RUN}
        order[B, P] = source[B, P // {_RUN}, P % {_RUN}].pad(0).cast('int64') + P // {_RUN} * {_RUN}
            where P in x.shape[1]
        keys[B, P] = x[B, order[B, P]].pad(0)
    """
    return op(text, outputs=("keys", "order"), dynamic=True)


def _search(
    name: str, place: str, extent: str, least: str, steps: int, descending: bool
) -> Iterator[str]:
    """`name0` is where the left run has got to when the merge reaches `place`.

    The right run has then got to `name_sum` minus that.
    """
    start, offset = f"({place} >> shift) * 2 * span", f"({place} & (1 << shift) - 1)"
    axis = f"where P in {extent}"
    yield f"{name}_sum[P] = 2 * {start} + span + {offset} {axis}"
    yield f"{name}_stop[P] = min({start} + 2 * span, x.shape[1]) {axis}"
    yield f"{name}_most[P] = min({start} + min({offset}, span), x.shape[1]) {axis}"
    skipped = f"max({name}_stop[P] - {start} - span, 0)"
    first = f"max({start} + {offset} - {skipped}, {start}, {least})"
    yield f"{name}{steps}[B, P] = {first} where B in x.shape[0]"
    for step in reversed(range(steps)):
        known = f"{name}{step + 1}[B, P]"
        further = f"({known} + {2**step})"
        left, right = f"x[B, {further} - 1].pad(0)", f"x[B, {name}_sum[P] - {further}].pad(0)"
        holds = f"{further} <= {name}_most[P] and not {_precedes(descending, right, left)}"
        yield f"{name}{step}[B, P] = {further} if {holds} else {known}"


@cache
def _merge(steps: int, descending: bool) -> Op:
    """Pairs of runs of `span` become runs of `2**shift`: whole, or cut to half.

    `before` holds the indices so far. Only the length of `like` counts: it is that of the results.
    """
    gap, left, right = 2**_NEAR_STEPS, "near0[B, P]", "(near_sum[P] - near0[B, P])"
    is_ahead = _precedes(descending, f"x[B, {right}].pad(0)", f"x[B, {left}].pad(0)")
    is_spent = f"{left} >= (P >> shift) * 2 * span + span"
    is_right = f"{right} < near_stop[P] and ({is_spent} or {is_ahead})"
    found = f"far0[B, P // {gap}].pad(0)"
    statements = [
        *_search(
            "far", f"P * {gap}", f"(like.shape[0] + {gap - 1}) // {gap}", "0", steps, descending
        ),
        *_search("near", "P", "like.shape[0]", found, _NEAR_STEPS, descending),
        f"source[B, P] = {right} if {is_right} else {left}",
        "keys[B, P] = x[B, source[B, P]].pad(0)",
        "order[B, P] = before[B, source[B, P]].pad(0)",
    ]
    inputs = "x", "before", "like", "span", "shift"
    return op("\n".join(statements), inputs=inputs, outputs=("keys", "order"), dynamic=True)


def merge_sort(
    rows: torch.Tensor, kept: int, descending: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's first `kept` elements in order, and maybe some more, with their indices."""
    keys, order = _first_runs(descending)(rows)
    merge, span = _merge(search_steps(rows.shape[1]), descending), _RUN
    while span < (length := keys.shape[1]):
        width = span if span >= kept else 2 * span
        pairs, rest = divmod(length, 2 * span)
        like = keys[0, : pairs * width + min(rest, width)]
        keys, order = merge(keys, order, like, span, width.bit_length() - 1)
        span = width
    return keys, order
