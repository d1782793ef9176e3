"""Bounds-check extraction: each run-time index check becomes a statement of its own.

    y[I] = x[ids[I]]   ->   check[I] = not 0 <= ids[I] < N;  y[I] = x[ids[I]], unchecked

Every load and store is masked in any case. With the checks apart, fusion and tiling may evaluate a
read speculatively, and no skeleton has to know what guards it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from einsmith.ir.build import FALSE, TRUE, all_of, apply, in_range
from einsmith.ir.dtypes import BOOL
from einsmith.ir.expr import Apply, Expr, Read, Tensor
from einsmith.ir.program import Statement
from einsmith.ir.ragged import is_ragged, unchecked
from einsmith.ir.walk import walk


def separate_checks(statements: list[Statement]) -> tuple[list[Statement], dict[str, str]]:
    """The statements with their checks before them, and the message for each check's tensor."""
    result: list[Statement] = []
    messages: dict[str, str] = {}
    for statement in statements:
        if statement.fault:
            messages[statement.tensor.name] = statement.fault
        if is_ragged(statement):  # its own loop has the checks: see `ragged_group`
            result.append(statement)
            continue
        for message, failed in index_checks(statement):
            domain = (*statement.axes, *statement.reduced)
            axes = tuple(axis for axis in domain if axis in failed.free)
            visited = (apply("lt", 0, axis.extent) for axis in domain if axis not in axes)
            value = unchecked(all_of([failed, *visited]))
            if value is not FALSE:
                name = f"check {len(messages)}"
                messages[name] = message
                flags = Tensor.dense(name, BOOL, tuple(axis.extent for axis in axes))
                result.append(Statement(flags, axes, value))
        indices = statement.indices and tuple(map(unchecked, statement.indices))
        value, guard = unchecked(statement.value), unchecked(statement.guard)
        result.append(replace(statement, value=value, guard=guard, indices=indices, checked=False))
    return result, messages


def _message(tensor: Tensor, dim: int) -> str:
    size = tensor.shape[dim]
    extent = f", whose size is {size}" if isinstance(size, int) else ""
    return f"an index is out of range for dimension {dim} of {tensor.name!r}{extent}"


def index_checks(statement: Statement) -> Iterator[tuple[str, Expr]]:
    """Each message, with the condition over the statement's axes under which it is raised."""
    accesses = [(r.tensor, r.indices, counts) for r, counts in _checked_reads(statement).items()]
    if statement.checked and statement.indices:
        accesses.append((statement.tensor, statement.indices, statement.guard))
    for tensor, indices, counts in accesses:
        for dim, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            yield _message(tensor, dim), all_of([counts, apply("not", in_range(index, size))])


def _checked_reads(statement: Statement) -> dict[Read, Expr]:
    """Each checked read, and the condition under which the program uses its value."""
    if not any(read.checked for read in statement.reads):
        return {}
    roots = dict.fromkeys(statement.expressions, statement.guard) | {statement.guard: TRUE}
    return read_conditions(roots, lambda read: read.checked)


def read_conditions(
    roots: Mapping[Expr, Expr], is_wanted: Callable[[Read], bool]
) -> dict[Read, Expr]:
    """The conditions under which some reads count, given those under which each root does."""
    order, counts = list(walk(*roots)), dict(roots)
    holders: set[Expr] = set()
    for node in order:
        if (isinstance(node, Read) and is_wanted(node)) or not holders.isdisjoint(node.children):
            holders.add(node)
    for node in (node for node in reversed(order) if node in holders):
        branches: list[Expr] = [TRUE] * len(node.children)
        if isinstance(node, Apply) and node.name == "select":
            branches[1:] = node.args[0], apply("not", node.args[0])
        for child, branch in zip(node.children, branches, strict=True):
            counts[child] = apply("or", counts.get(child, FALSE), all_of([counts[node], branch]))
    return {node: counts[node] for node in order if isinstance(node, Read) and is_wanted(node)}
