"""A top-k as a gather at its places, so that only the chosen scores get a gradient.

s[I, J] +=! q[I, D] * x[J, D];  v[I, R] top=! s[I, J]
->   v_places[I, R] argtop=! s[I, J];  v[I, R] +=! q[I, D] * x[v_places[I, R], D]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.autodiff.softmax import Softmaxes
from einsmith.autodiff.states import saved_states
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Combine, Expr, Read, Tensor
from einsmith.ir.program import Program, Statement, live
from einsmith.ir.recurrences import has_recurrence
from einsmith.ir.scores import ScoreCopies, ScoreMakers, read_at_places
from einsmith.ir.walk import hint, rewrite_each, substitute
from einsmith.language.source import fresh_name

_SPARSE = 128
"""With fewer scores for each result, a product with all their gradients beats a scatter."""


def as_gathers(statements: Sequence[Statement], names: set[str]) -> list[Statement]:
    """Without any `top=!`, and with the chosen scores computed apart where they are few."""
    done = with_places(statements, names)
    for name in [each.tensor.name for each in done if _is_sparse(each)]:
        done = _with_chosen_scores(done, next(s for s in done if s.tensor.name == name), names)
    return done


def with_places(statements: Sequence[Statement], names: set[str]) -> list[Statement]:
    """Each `top=!` as an `argtop=!` and a gather."""
    done: list[Statement] = []
    for statement in statements:
        if statement.combine is Combine.TOP:
            name = fresh_name(f"{statement.tensor.name}_places", names)
            places = Tensor.dense(name, INT64, statement.tensor.shape)
            done.append(replace(statement, tensor=places, combine=Combine.ARGTOP))
            value = substitute(
                statement.value, {statement.reduced[0]: Read(places, statement.axes)}
            )
            statement = Statement(statement.tensor, statement.axes, value)
        done.append(statement)
    return done


def saved_tensors(program: Program, prepared: Softmaxes) -> list[Tensor]:
    """What a forward pass keeps: softmaxes' statistics, states, and the places that it chose."""
    own, statements = {each.tensor.name for each in program.statements}, prepared.statements
    saved = [tensor for tensor in prepared.saved if tensor.name in own]
    if any(each.is_scatter for each in statements) or has_recurrence(statements):
        return saved + saved_states(program)
    results = [each.name for each in program.outputs if each.dtype.is_float]
    return saved + [each.tensor for each in live(statements, results) if each.rank is not None]


def _is_sparse(top: Statement) -> bool:
    if top.rank is None:
        return False
    return hint(top.reduced[0].extent) >= _SPARSE * hint(top.axes[top.rank].extent)


def _with_chosen_scores(
    statements: list[Statement], top: Statement, names: set[str]
) -> list[Statement]:
    """Reads of scores at the places that `top` gives are computed there."""
    done: list[Statement] = []
    makers = ScoreMakers.of(top, statements)
    copies = ScoreCopies(makers, done, lambda name: fresh_name(f"{name}_chosen", names))

    def chosen(read: Read) -> Expr | None:
        found = read_at_places(read, top) if read.tensor in makers.defined else None
        if found is None:
            return None
        general, places = found
        own = substitute(general, {top.reduced[0]: Read(top.tensor, top.axes)})
        moves = dict(zip(top.axes, places.indices, strict=True))
        return substitute(copies.of(own, top.axes), moves)

    for statement in statements:
        done.append(replace(statement, value=rewrite_each(Read, statement.value, chosen)))
    return done
