"""Canonicalisation before fusion: dead code, checks, means, scatters, unit axes and short sums.

t[I] +=! x[I, K] where K in 3   ->   t[I] = x[I, 0] + x[I, 1] + x[I, 2]
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from einsmith.devices.device import Device
from einsmith.ir.build import TRUE, const, identity
from einsmith.ir.dtypes import INT64
from einsmith.ir.expr import Apply, Axis, Combine, Expr, Read, Tensor, as_expr
from einsmith.ir.factors import is_product
from einsmith.ir.operations import COMPARISONS
from einsmith.ir.program import Program, Statement, live
from einsmith.ir.ragged import is_ragged
from einsmith.ir.walk import find, slope_hint, substitute
from einsmith.plan.algebra import combined
from einsmith.plan.exact_scores import exact_scores
from einsmith.plan.faults import separate_checks
from einsmith.plan.group import points, tagged
from einsmith.plan.means import correct_means
from einsmith.plan.ragged import plan_ranges
from einsmith.plan.ranks import expand_ranks
from einsmith.plan.scatter import expand_scatter
from einsmith.plan.slice_updates import slices_as_selects

_FEW_TERMS = 8
_DEEPEST_TERM = 20
_MANY_ROWS = 1 << 17
_STEPS = COMPARISONS | frozenset({"floor", "ceil", "trunc", "round", "floordiv", "mod", "fmod"})


@dataclass(frozen=True)
class Prepared:
    statements: tuple[Statement, ...]
    """Live ones only. Reduced axes are tagged, and ordered from the widest stride down."""
    results: frozenset[str]
    """The tensors that must be written."""
    scattered: frozenset[str]
    exact: frozenset[str]
    """Those that are not to be rounded to 16 bits."""
    faults: dict[str, str]
    """For the tensor of each run-time check, its message."""
    approx_division: bool
    tf32: bool
    deterministic: bool
    assumptions: frozenset[Expr]


def prepare(program: Program, device: Device) -> Prepared:
    outputs = {tensor.name for tensor in program.outputs}
    inputs = {tensor.name for tensor in program.inputs}
    visible = outputs | inputs
    ragged = plan_ranges(live(program.statements, visible), visible, device)
    checked, faults = separate_checks(live(ragged, visible))
    checked = live(expand_ranks(checked, visible, device, program.tf32), {*visible, *faults})
    # Decided first: the comparisons that the rewrites below add are not discontinuities.
    approx_division = not any(_has_steps(statement, inputs) for statement in checked)
    checked = slices_as_selects(list(map(_without_trivial_axes, checked)))
    checked = live(correct_means(checked), {*visible, *faults})
    read = {read.tensor.name for statement in checked for read in statement.reads}
    keeps_rows = device.is_gpu and _rereads_rows(checked)
    statements: list[Statement] = []
    for tag, statement in enumerate(checked):
        if statement.is_scatter:
            parts = expand_scatter(statement, tag, device, program.deterministic)
            statements += map(_without_trivial_axes, parts)
        elif is_ragged(statement) or (keeps_rows and _folds_dense_rows(statement)):
            statements.append(statement)
        elif statement.tensor.name in read - outputs and not _is_a_groups(statement, checked):
            statements.append(_unrolled(statement))
        else:
            statements.append(statement)
    statements = _exact_extremes(statements, outputs & read)
    tagged_statements = tuple(_ordered(each, tag) for tag, each in enumerate(statements))
    scattered = frozenset(statement.tensor.name for statement in statements if statement.is_scatter)
    return Prepared(
        statements=tagged_statements,
        results=frozenset(visible | set(faults)),
        scattered=scattered,
        exact=exact_scores(statements, visible),
        faults=faults,
        approx_division=approx_division,
        tf32=program.tf32,
        deterministic=program.deterministic,
        assumptions=frozenset(program.assumptions),
    )


def original_name(name: str) -> str:
    """The program's own tensor behind one that a rewrite adds: `x` for `x exact`."""
    return name.partition(" ")[0]


def _without_trivial_axes(statement: Statement) -> Statement:
    """The statement without axes of extent 1, and without reductions over nothing."""
    units = {axis: 0 for axis in (*statement.axes, *statement.reduced) if axis.extent == 1}
    value, guard, *indices = (substitute(expr, units) for expr in statement.expressions)
    statement = replace(statement, value=value, guard=guard)
    if statement.is_scatter:
        axes = tuple(axis for axis in statement.axes if axis not in units)
        return replace(statement, axes=axes, indices=tuple(indices))
    combine, reduced = statement.combine, tuple(a for a in statement.reduced if a not in units)
    if combine is None or (reduced and all(axis.extent != 0 for axis in reduced)):
        return replace(statement, reduced=reduced)
    if combine.gives_index:
        value = const(0, INT64)
    elif reduced:
        value = identity(combine, value.dtype)
    return replace(statement, value=value, combine=None, reduced=())


def _is_a_groups(statement: Statement, statements: list[Statement]) -> bool:
    """Whether it is a short statistic that each of its terms reads, as `m[C // 4]`. Written out,
    it would be computed for each of them."""
    if len(statement.reduced) != 1 or not 2 < (count := points(statement.reduced)) <= _FEW_TERMS:
        return False
    quotients = (index for each in statements for read in each.reads for index in read.indices)
    runs = {i.args[1] for i in quotients if isinstance(i, Apply) and i.name == "floordiv"}
    (axis,) = statement.reduced
    places = [index for read in statement.reads for index in read.indices if axis in index.free]
    return as_expr(count) in runs and len(places) == 1 and len(places[0].free) > 1


def _rereads_rows(statements: list[Statement]) -> bool:
    """Whether it passes over many rows again after a fold, as a norm does, and has no product.
    Written out, such a fold would load a row term by term for each of its elements."""
    rest = itertools.dropwhile(lambda each: not _folds_dense_rows(each), statements)
    sizes = [points((*each.axes, *each.reduced)) for each in rest]
    return any(size >= sizes[0] for size in sizes[1:]) and not any(map(is_product, statements))


def _folds_dense_rows(statement: Statement) -> bool:
    if len(statement.reduced) != 1 or points(statement.axes) < _MANY_ROWS:
        return False
    (axis,) = statement.reduced
    along = (read for read in statement.reads if axis in read.free)
    return points([axis]) > 2 and all(
        axis in read.indices and slope_hint(read.tensor.offset(read.indices), axis) == 1
        for read in along
    )


def _unrolled(statement: Statement) -> Statement:
    """A reduction of a few terms as a pointwise statement, which fuses into anything."""
    extents = [axis.extent for axis in statement.reduced if isinstance(axis.extent, int)]
    is_short = len(extents) == len(statement.reduced) and points(statement.reduced) <= _FEW_TERMS
    if statement.combine is None or statement.combine.gives_index or statement.rank is not None:
        return statement
    if not is_short or statement.value.depth > _DEEPEST_TERM:
        return statement
    terms = (
        substitute(statement.value, dict(zip(statement.reduced, at, strict=True)))
        for at in itertools.product(*map(range, extents))
    )
    return replace(statement, value=combined(statement.combine, terms), combine=None, reduced=())


def picks_an_operand(statement: Statement) -> bool:
    value = statement.value
    is_pointwise_pick = isinstance(value, Apply) and value.name in ("max", "min")
    return statement.combine in (Combine.MAX, Combine.MIN) or is_pointwise_pick


def _exact_extremes(statements: list[Statement], reread: set[str]) -> list[Statement]:
    """Later statements read an output's maximum before it is rounded to a narrow float."""
    scattered = {statement.tensor for statement in statements if statement.is_scatter}
    twins: dict[Tensor, Tensor] = {}
    result = []
    for statement in statements:
        moved = {r: Read(twins[r.tensor], r.indices) for r in statement.reads if r.tensor in twins}
        statement = replace(statement, value=substitute(statement.value, moved))
        tensor, axes = statement.tensor, statement.axes
        is_plain = tensor not in scattered and statement.guard is TRUE
        is_rounded = tensor.name in reread and tensor.dtype.is_narrow_float
        if is_plain and is_rounded and picks_an_operand(statement):
            twins[tensor] = Tensor.dense(f"{tensor.name} exact", tensor.dtype, tensor.shape)
            result.append(replace(statement, tensor=twins[tensor]))
            statement = _without_trivial_axes(Statement(tensor, axes, Read(twins[tensor], axes)))
        result.append(statement)
    return result


def _ordered(statement: Statement, tag: int) -> Statement:
    """With its reduced axes tagged, and the one of least stride last."""
    reads = statement.reads

    def stride(axis: Axis) -> int:
        steps = (slope_hint(read.tensor.offset(read.indices), axis) for read in reads)
        return next((abs(step) for step in steps if step), 0)

    renamed = {axis: tagged(axis, tag) for axis in sorted(statement.reduced, key=stride)[::-1]}
    value = substitute(statement.value, renamed)
    return replace(statement, value=value, reduced=tuple(renamed.values()))


def _has_steps(statement: Statement, inputs: set[str]) -> bool:
    """Whether a computed float feeds a discontinuous operation, such as `floor` or `<`."""

    def is_computed(value: Expr) -> bool:
        is_made = isinstance(value, Apply) or (
            isinstance(value, Read) and value.tensor.name not in inputs
        )
        return is_made and value.dtype.is_float

    def is_step(op: Apply) -> bool:
        jumps = op.name in _STEPS or (op.name == "cast" and not op.dtype.is_float)
        return jumps and any(map(is_computed, op.args))

    if statement.combine and statement.combine.gives_index and is_computed(statement.value):
        return True
    return any(map(is_step, find(Apply, *statement.expressions)))
