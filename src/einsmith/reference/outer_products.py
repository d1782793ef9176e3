"""The error that the chunked form may add to a recurrence whose state gains outer products.

It rounds the operands of its matrix products: the keys or values times their gates, the scores, and
the state. Each of those errs by a share of the sizes of the state's terms, whatever they sum to.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from einsmith.ir.build import const
from einsmith.ir.dtypes import FLOAT32, DType
from einsmith.ir.expr import Apply, Expr, Read
from einsmith.ir.program import Statement
from einsmith.ir.recurrences import Recurrence
from einsmith.ir.walk import rewrite_each, walk

OPERAND_ROUNDINGS = 4


def operand_type(cycle: Recurrence, outer: Collection[str], tf32: bool) -> DType | None:
    """The 16-bit type of an outer product in the cycle. TF32 has the digits of float16.

    `outer` names the tensors that hold one.
    """
    if any(each.reduced for each in cycle.statements):
        return None

    def is_outer(node: Expr) -> bool:
        match node:
            case Read(tensor):
                return tensor.name in outer and tensor.name not in cycle.dim_of
            case Apply("mul", (left, right)):
                return bool(left.free - right.free and right.free - left.free)
        return False

    types = {node.dtype for node in walk(*(s.value for s in cycle.statements)) if is_outer(node)}
    types |= {DType.FLOAT16} if tf32 and FLOAT32 in types else set()
    return next((each for each in (DType.BFLOAT16, DType.FLOAT16) if each in types), None)


def new_terms(cycle: Recurrence, statement: Statement) -> Statement:
    """What one of the cycle's statements adds to the state, which is its value at a state of 0."""

    def dropped(read: Read) -> Expr | None:
        return const(0, read.dtype) if read.tensor.name in cycle.dim_of else None

    return replace(statement, value=rewrite_each(Read, statement.value, dropped))
