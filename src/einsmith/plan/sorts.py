"""Sorts: the only top-k that reaches a plan, whose rows of integers each fit one tile.

y[I, R] top=! x[I, K]   ->   sort over K, with a write along the row that stops at R's extent
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.ir.build import apply
from einsmith.ir.program import Statement
from einsmith.plan.group import Group, Write


def sort_group(statement: Statement, write: Write) -> Group:
    """In its write, the fold stands for the term that comes at each place of the falling order."""
    *rows, rank = statement.axes
    (along,) = statement.reduced
    kept = apply("lt", along, rank.extent)
    swept = replace(write, indices=(*write.indices[:-1], along), guard=kept, sweeps=True)
    return Group("sort", tuple(axis for axis in rows if axis.extent != 1), (swept,), (along,))
