"""Softmaxes of a product's result, as in attention: what their gradients save, and leave out.

    o[I, E] +=! e[I, J] / z[I] * v[J, E]   ->   d_z[I] +=! -d_o[I, E] * o[I, E] / z[I]

The result is proportional to `1 / z`, so the gradient of `z` needs no pass over the scores.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.autodiff.shifts import cancels, is_extreme, proportional
from einsmith.ir.build import all_of, apply, conjuncts, const, select
from einsmith.ir.expr import Apply, Axis, Const, Expr, Read, Tensor
from einsmith.ir.factors import is_product
from einsmith.ir.program import Statement
from einsmith.ir.recurrences import recurrent_names
from einsmith.ir.walk import rewrite, substitute
from einsmith.language.source import fresh_name

_Names = frozenset[str]


@dataclass(frozen=True)
class Normaliser:
    """A statement's values are proportional to `inverse`, which is one over `total`, at `row`."""

    total: Tensor
    inverse: Tensor
    row: tuple[Axis, ...]


@dataclass
class Softmaxes:
    statements: list[Statement]
    """They multiply by each normaliser's inverse, which is to get no gradient."""
    normalisers: dict[str, list[Normaliser]] = field(default_factory=dict)
    """By the tensor that is proportional."""
    statistics: list[Tensor] = field(default_factory=list)
    """The rows' maxima and sums, each of which takes a pass over the scores."""

    @property
    def inverses(self) -> set[str]:
        return {each.inverse.name for own in self.normalisers.values() for each in own}

    @property
    def normalised(self) -> list[Tensor]:
        return [each.tensor for each in self.statements if each.tensor.name in self.normalisers]

    @property
    def saved(self) -> list[Tensor]:
        """What a forward pass keeps for its gradient."""
        return [*(replace(t, dtype=t.dtype.computed) for t in self.statistics), *self.normalised]


def softmaxes(forward: Sequence[Statement], results: Collection[str], names: set[str]) -> Softmaxes:
    """It depends on no size, so that a traced call and a real one agree on what is saved."""
    found = Softmaxes(list(forward))
    if any(statement.is_scatter for statement in forward):
        return found
    matrices, folded = _classes(forward)
    tops: set[str] = set()
    after, recurrent = set[str](), recurrent_names(forward)
    for at, statement in enumerate(forward):
        name = statement.tensor.name
        if folded[name] and is_extreme(statement) and cancels(forward, at, results):
            tops.add(name)
        elif after.isdisjoint(read.tensor.name for read in statement.reads):
            continue
        after.add(name)
        if folded[name] and statement.tensor.dtype.is_float and name not in recurrent:
            found.statistics += [statement.tensor] * (name in tops or bool(statement.reduced))
            others = {each for each, own in matrices.items() if own and not own & folded[name]}
            _divide_once(found, statement.tensor, others, results, names)
    pointwise = (each for each in forward if not each.reduced)
    defined = {each.tensor.name: each for each in pointwise if each.tensor.name not in recurrent}
    found.statements = [
        replace(each, value=rewrite(each.value, lambda node: _masked(node, tops, defined)))
        for each in found.statements
    ]
    return found


def _classes(forward: Sequence[Statement]) -> tuple[dict[str, _Names], dict[str, _Names]]:
    """For each tensor, the products that it is a pointwise function of, and those that it folds."""
    matrices: dict[str, _Names] = {}
    folded: dict[str, _Names] = {}
    for statement in forward:
        name, reads = statement.tensor.name, [read.tensor.name for read in statement.reads]
        own, folds = (
            _Names().union(*(known.get(read, ()) for read in reads)) for known in (matrices, folded)
        )
        if is_product(statement):
            matrices[name], folded[name] = _Names([name]), _Names()
        elif statement.reduced:
            matrices[name], folded[name] = _Names(), own
        else:
            matrices[name], folded[name] = own, _Names() if own else folds
    return matrices, folded


def _divide_once(
    found: Softmaxes, total: Tensor, ends: set[str], results: Collection[str], names: set[str]
) -> None:
    """Makes `total` a normaliser, if all that it divides flows into one of `ends`."""
    inverse = replace(total, name=fresh_name(f"{total.name}_inverse", set(names)))

    def multiplied(node: Expr) -> Expr | None:
        match node:
            case Apply("div", (value, Read(tensor, indices))) if tensor == total:
                return apply("mul", value, Read(inverse, indices))
        return None

    trial = [replace(each, value=rewrite(each.value, multiplied)) for each in found.statements]
    at = 1 + next(at for at, each in enumerate(trial) if each.tensor == total)
    axes = trial[at - 1].axes
    value = apply("div", const(1, total.dtype), Read(total, axes))
    trial.insert(at, Statement(inverse, axes, value))
    if end := proportional(trial, at, ends, results):
        names.add(inverse.name)
        found.statements = trial
        found.normalisers.setdefault(end[0], []).append(Normaliser(total, inverse, end[1]))


def _masked(node: Expr, tops: Collection[str], defined: Mapping[str, Statement]) -> Expr | None:
    """A weight under its score's mask, by which the gradient's kernels can then skip tiles."""
    match node:
        case Apply("exp", (Apply("sub", (score, Read(top))),)) if top.name in tops:
            return select(all_of(_mask(score, defined)), node, const(0, node.dtype))
    return None


def _mask(score: Expr, defined: Mapping[str, Statement]) -> list[Expr]:
    """Conditions outside which the score is minus infinity."""
    match score:
        case Read(tensor, indices) if tensor.name in defined:
            statement = defined[tensor.name]
            places = dict(zip(statement.axes, indices, strict=True))
            return _mask(substitute(statement.value, places), defined)
        case Apply("select", (condition, value, Const(fill))) if fill == -math.inf:
            return conjuncts(condition) + _mask(value, defined)
        case Apply("select", (condition, Const(fill), value)) if fill == -math.inf:
            return conjuncts(apply("not", condition)) + _mask(value, defined)
        case Apply("add", (left, right)):
            return _mask(left, defined) + _mask(right, defined)
        case Apply("mul" | "div", (value, Const(scale))) if 0 < scale < math.inf:
            return _mask(value, defined)
        case Apply("promote" | "cast", (value,)) if value.dtype.is_float:
            return _mask(value, defined)
    return []
