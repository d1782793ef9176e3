"""The 16-bit tensors that must keep float32's digits if they are stored.

A softmax's maximum may leave one program in float32, and meet the scores again in another, as
between attention's two passes. Scores that only one of the two rounded would not cancel it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from einsmith.ir.dtypes import FLOAT32
from einsmith.ir.expr import Apply, Combine, Read
from einsmith.ir.program import Statement
from einsmith.ir.walk import find


def exact_scores(statements: Sequence[Statement], visible: Collection[str]) -> frozenset[str]:
    """`visible` names the program's inputs and outputs."""
    found: set[str] = set()
    maxima: set[str] = set()
    for statement in reversed(statements):
        name, reads = statement.tensor.name, [read.tensor.name for read in statement.reads]
        found.update(read.tensor.name for read in _shifted(statement, visible))
        match statement.value:
            case Apply("cast", (Read(source),)) if name in visible:
                maxima.update([source.name] * (statement.tensor.dtype is FLOAT32))
        if (name in found and not statement.reduced) or (
            name in maxima and statement.combine is Combine.MAX
        ):
            found.update(reads)
        elif name in maxima and not statement.reduced:
            maxima.update(reads)
    return frozenset(found)


def _shifted(statement: Statement, visible: Collection[str]) -> Iterator[Read]:
    """What it reads for scores from which it takes a given float32 maximum."""
    for node in find(Apply, statement.value):
        match node:
            case Apply("exp", (Apply("sub", (score, Read(top))),)) if top.name in visible:
                yield from find(Read, score) if top.dtype is FLOAT32 else ()
