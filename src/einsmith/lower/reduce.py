"""The map and reduce skeletons: plain tiling, which can run any group. A map has no folds.

y[I] +=! x[I, K]   ->   parallel for I_tile:  for K_step: sum += x_tile;  y_tile = sum along K
"""

from __future__ import annotations

import itertools
from collections import Counter
from contextlib import AbstractContextManager, nullcontext

from einsmith.ir.build import apply, promote
from einsmith.ir.expr import Apply, Expr, Fold
from einsmith.ir.operations import COSTLY
from einsmith.ir.walk import hint, walk
from einsmith.lower.accumulate import Accumulator, accumulating
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.span import IndexEnv, ReductionNest, Span
from einsmith.lower.tile import TileDim
from einsmith.plan.group import Group
from einsmith.plan.rescale import in_passes


def lower_reduce(builder: KernelBuilder) -> None:
    (rows, cols), nest = builder.spans(), builder.nest()
    with builder.grid(rows, cols) as (others, row, col):

        def block(is_looped: bool) -> None:
            across = others & cols.env(col)
            copies = [across & rows.env(row, copy) for copy in range(rows.copies)]
            _lower_block(builder, copies, (rows, cols), nest, is_looped)

        may_fit = isinstance(nest.steps, Expr) and hint(nest.steps) == 1 and not nest.looped
        if may_fit and not builder.group.is_single_pass:
            # A row of run-time length that fits one tile is still read only once.
            with builder.branch(apply("lt", nest.steps, 2)):
                block(is_looped=False)
            with builder.branch(apply("lt", 1, nest.steps)):
                block(is_looped=True)
        else:
            block(nest.steps != 1 or builder.part is not None)


def _lower_block(
    builder: KernelBuilder,
    copies: list[IndexEnv],
    spans: tuple[Span, Span],
    nest: ReductionNest,
    is_looped: bool,
) -> None:
    group, (rows, cols) = builder.group, spans
    dims = rows.dims + nest.span.dims + cols.dims

    def steps(states: list[Accumulator]) -> AbstractContextManager[list[IndexEnv]]:
        if is_looped:
            return accumulating(builder, states, nest, copies[0])
        return nullcontext(nest.envs(0))

    for folds in in_passes(group.folds):
        states = [
            (env, Accumulator(builder, fold, dims, nest.span.dim, early=False))
            for env in copies
            for fold in folds
        ]
        with steps([state for _, state in states]) as terms:
            if not is_looped and len(terms) == len(copies) == 1:
                _keep_costly(builder, folds, copies[0], terms[0], dims)
            for env, state in states:
                state.add([IndexEnv(env.values | term.values, term.valid) for term in terms])
        for env, state in states:
            env.values[state.fold] = state.result()
    # A map's only loop is a scatter's, over the axes that it must take in order.
    stepping = [write for write in group.writes if write.sweeps or group.kind == "map"]
    for env, write in itertools.product(copies, group.writes):
        if write not in stepping:
            builder.write(write, env, rows.dims + cols.dims)
    if stepping:
        with steps([]) as terms:
            for term, env in itertools.product(terms, copies):
                point = _with_old_values(builder, env & term, dims)
                for write in stepping:
                    builder.write(write, point, dims)


def _with_old_values(builder: KernelBuilder, env: IndexEnv, dims: tuple[TileDim, ...]) -> IndexEnv:
    """Where a group updates several tensors in place, it loads from them before any store."""
    group = builder.group
    written = {write.tensor for write in group.writes}
    values = dict(env.values)
    for read in group.reads if len(written) > 1 else ():
        if read.tensor in written:
            values[read] = promote(builder.let("old", builder.value(read, env), dims), read.dtype)
    return IndexEnv(values, env.valid)


def _keep_costly(
    builder: KernelBuilder,
    folds: list[Fold],
    env: IndexEnv,
    term: IndexEnv,
    dims: tuple[TileDim, ...],
) -> None:
    """With the whole row in one tile, keeps what a later pass would compute again."""
    wanted = set(_costly(*(fold.body for fold in folds)))
    for node in _shared(builder.group):
        if node in wanted and node not in env.values:
            kept = builder.let("kept", builder.value(node, env & term), dims)
            env.values[node] = promote(kept, node.dtype)


def _costly(*roots: Expr) -> list[Expr]:
    own = walk(*roots, stop=lambda node: isinstance(node, Fold))
    return [node for node in own if isinstance(node, Apply) and node.name in COSTLY]


def _shared(group: Group) -> list[Expr]:
    users = [fold.body for fold in group.folds] + [write.value for write in group.writes]
    counts = Counter(node for user in users for node in _costly(user))
    return [node for node, count in counts.items() if count > 1 and node.free & set(group.reduced)]
