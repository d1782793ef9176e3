"""The results of recurrences that a backward pass takes, and so need not run again."""

from __future__ import annotations

from einsmith.ir.expr import Apply, Const, Expr, Read, Tensor
from einsmith.ir.program import Program
from einsmith.ir.recurrences import Recurrence, recurrences
from einsmith.ir.walk import walk

_ADDITIVE = frozenset({"add", "sub", "neg", "promote", "cast", "pin"})


def saved_states(program: Program) -> list[Tensor]:
    """The float states that are results. The gradient of a plain filter reads no state."""
    scattered = {each.tensor for each in program.statements if each.is_scatter}
    return [
        tensor
        for cycle in recurrences(program.statements)
        for tensor in (each.tensor for each in cycle.statements)
        if tensor in program.outputs and tensor not in scattered and tensor.dtype.is_float
        if cycle.depths[tensor.name] and not _has_constant_gates(cycle)
    ]


def _has_constant_gates(cycle: Recurrence) -> bool:
    holders: set[Expr] = set()
    for node in walk(*(each.value for each in cycle.statements)):
        if isinstance(node, Read) and node.tensor.name in cycle.dim_of:
            holders.add(node)
        elif not holders.isdisjoint(node.children):
            match node:
                case Apply("select", (test, _, _)) if test not in holders:
                    holders.add(node)
                case Apply("mul" | "div", (_, Const())) | Apply("mul", (Const(), _)):
                    holders.add(node)
                case Apply(name) if name in _ADDITIVE:
                    holders.add(node)
                case _:
                    return False
    return not any(each.reduced for each in cycle.statements)
