"""How results change when a row's statistic is shifted or scaled.

A maximum that only stabilises a computation, as softmax's does, needs no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from einsmith.ir.expr import Apply, Axis, Combine, Const, Expr, Read
from einsmith.ir.program import Statement
from einsmith.ir.recurrences import recurrent_names
from einsmith.ir.walk import substitute, walk


@dataclass(frozen=True)
class _Response:
    """Moving the statistic at `row` by t adds `rate * t` to a value, or else to its logarithm."""

    row: tuple[Expr, ...]
    rate: float
    scales: bool = False


class _OtherDependence(Exception):
    """A value depends on the statistic in some other way."""


def is_extreme(statement: Statement) -> bool:
    value = statement.value
    picks = not statement.combine and isinstance(value, Apply) and value.name in ("max", "min")
    match value:
        case Apply("select", (Read(), Read(), Const(0))) if not statement.combine:
            picks = True  # as over ranges on an output axis, where it is 0 outside them
    return not statement.is_scatter and (picks or statement.combine in (Combine.MAX, Combine.MIN))


def cancels(statements: Sequence[Statement], at: int, results: Collection[str]) -> bool:
    """Whether `results` stay as they are, whatever values statement `at` gives."""
    try:
        moved = [statements[each].tensor.name for each, _ in _responses(statements, at, False)]
    except _OtherDependence:
        return False
    return set(moved).isdisjoint(results)


def proportional(
    statements: Sequence[Statement], at: int, ends: Collection[str], results: Collection[str]
) -> tuple[str, tuple[Axis, ...]] | None:
    """The first of `ends` through which all uses of statement `at` flow, if it is proportional.

    Also the axes at which it reads that statement.
    """
    earlier: set[str] = set()
    with suppress(_OtherDependence):
        for each, response in _responses(statements, at, True):
            name, axes = statements[each].tensor.name, statements[each].axes
            later = {read.tensor.name for other in statements[each + 1 :] for read in other.reads}
            if name in ends and earlier.isdisjoint(later.union(results)):
                row = tuple(index for index in response.row if isinstance(index, Axis))
                is_plain = len(set(row) & set(axes)) == len(response.row)
                return (name, row) if is_plain and response.scales and response.rate == 1 else None
            earlier.add(name)
    return None


def _responses(
    statements: Sequence[Statement], at: int, scales: bool
) -> Iterator[tuple[int, _Response]]:
    """The statements that change with the one `at`, that one first."""
    first, recurrent = statements[at], recurrent_names(statements)
    if first.tensor.name in recurrent:
        raise _OtherDependence
    tensors = {first.tensor.name: (first, _Response(first.axes, 1.0, scales))}
    yield at, tensors[first.tensor.name][1]
    for place, statement in enumerate(statements[at + 1 :], at + 1):
        responses: dict[Expr, _Response | None] = {}
        for node in walk(*statement.expressions):
            responses[node] = _response(node, responses, tensors)
        response = responses[statement.value]
        if (statement.is_scatter or statement.tensor.name in recurrent) and any(responses.values()):
            raise _OtherDependence
        if response:
            same_row = all(index.free.isdisjoint(statement.reduced) for index in response.row)
            is_linear = statement.combine is Combine.SUM and response.scales and same_row
            if statement.combine and not is_linear:
                raise _OtherDependence
            tensors[statement.tensor.name] = statement, response
            yield place, response
        elif statement.tensor.name in tensors:
            raise _OtherDependence


def _response(
    node: Expr,
    responses: Mapping[Expr, _Response | None],
    tensors: Mapping[str, tuple[Statement, _Response]],
) -> _Response | None:
    moved = [response for child in node.children if (response := responses[child])]
    if isinstance(node, Read) and node.tensor.name in tensors and not moved:
        statement, response = tensors[node.tensor.name]
        places = dict(zip(statement.axes, node.indices, strict=True))
        return replace(response, row=tuple(substitute(index, places) for index in response.row))
    if not moved:
        return None
    some = moved[0]
    alike = all((each.row, each.scales) == (some.row, some.scales) for each in moved)
    if not (isinstance(node, Apply) and node.dtype.is_float and alike):
        raise _OtherDependence
    rates = [response.rate if (response := responses[arg]) else 0.0 for arg in node.args]
    scales = some.scales
    match node.name, some.scales, node.args:
        case ("cast" | "promote", _, _) | ("neg", True, _):
            rate = rates[0]
        case "neg", False, _:
            rate = -rates[0]
        case ("add", False, _) | ("mul", True, _):
            rate = rates[0] + rates[1]
        case ("sub", False, _) | ("div", True, _):
            rate = rates[0] - rates[1]
        case "add" | "sub", True, _ if rates[0] == rates[1]:
            rate = rates[0]
        case "mul", False, (Const(factor), _) | (_, Const(factor)):
            rate = some.rate * factor
        case ("exp", False, _) | ("log", True, _):
            rate, scales = rates[0], not scales
        case "select", _, (_, _, Const(fill)) if fill == 0 if scales else math.isinf(fill):
            rate = rates[1]
        case _:
            raise _OtherDependence
    return _Response(some.row, rate, scales) if rate else None
