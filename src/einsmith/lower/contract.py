"""The contract skeleton: a tiled GEMM on a matrix instruction, with a fused epilogue.

    y = relu(x @ w)   ->   for K_step: sum += dot(x_tile, w_tile);  y_tile = max(sum, 0)

Products over the same axes share the loop. A block's scale multiplies each step's sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from einsmith.devices.instructions import Instruction, instruction_named
from einsmith.ir.build import apply, cast, const, promote, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Expr, Size, as_expr, as_size
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.loop_bounds import loop_bounds
from einsmith.lower.partial_sums import PartialSums
from einsmith.lower.phases import TilePhases
from einsmith.lower.scalars import machine, narrowed
from einsmith.lower.span import IndexEnv, Span
from einsmith.lower.split_floats import (
    PART,
    add_by_terms,
    add_split,
    is_split,
    repairing,
    stored_parts,
)
from einsmith.lower.tile import Assign, Dot, Tile
from einsmith.lower.tile_scalars import filled, masked_load, steps_within, with_tile_scalars
from einsmith.lower.winograd import lower_winograd
from einsmith.plan.algebra import assume
from einsmith.plan.contraction import Product, oriented
from einsmith.plan.data_bounds import DataBounds, stored_until
from einsmith.plan.mapping import usable


def lower_contract(builder: KernelBuilder) -> None:
    if builder.schedule.winograd_side:
        lower_winograd(builder)
        return
    (rows, cols), nest = builder.spans(), builder.nest()
    found = oriented(builder.group, rows.axes)
    dims, k = rows.dims + cols.dims, nest.span.dim
    assert found is not None and k is not None
    phases = TilePhases.of(builder.group, builder.schedule)
    products = phases.products(found.products)
    with builder.grid(rows, cols, phases.axes, phases.tiles) as (others, row, col):
        others = with_tile_scalars(builder, others)
        if ends := DataBounds.of(builder.group, nest.span.axes, rows.axes + cols.axes):
            nest = replace(nest, tiles=steps_within(builder, ends, nest.span, others))
        down, across = rows.env(row), cols.env(col)
        used = _used(builder, rows, down, others), _used(builder, cols, across, others)
        env = others & down & across
        zeros = (const(0, product.fold.dtype.computed) for product in products)
        totals = [builder.let("sum", zero, dims) for zero in zeros]
        bounds = loop_bounds(builder.group, nest.looped, rows.axes + cols.axes + phases.axes)
        stops = {each.axis: as_size(builder.value(as_expr(each.stop), others)) for each in bounds}
        holding = [*ends.gates, *(each.guard for each in bounds)]

        def each_dot(into: list[Tile]) -> Iterator[Dot]:
            """Opens the loop over the steps, in which the caller adds each product to its tile."""
            with builder.steps(replace(nest, stops=stops), others) as terms:
                for term in terms:
                    at = IndexEnv(env.values | term.values, term.valid)
                    deep = filled(builder, nest.span, ends.stop, replace(at, filled=term.filled))
                    for product, total in zip(products, into, strict=True):
                        if phases.misses(product, term):
                            continue
                        instruction, dtype = choose_instruction(builder, product)
                        left, right = (assume(side, holding) for side in (product.a, product.b))
                        right, stored = stored_parts(right)
                        a, b = (operand(builder, side, at, dtype) for side in (left, right))
                        parts = tuple(operand(builder, part, at, PART) for part in stored)
                        scale = product.scale and builder.value(product.scale, at)
                        yield Dot(
                            total, a, b, k, instruction.name, *used, deep, False, scale, parts
                        )

        schedule = builder.schedule
        if is_split(schedule, builder.device) and not schedule.takes_split_dots:
            for dot in each_dot(totals):
                add_split(builder, dot)
            with repairing(builder, totals) as again:
                for dot in each_dot(again):
                    add_by_terms(builder, dot)
        else:
            for dot in each_dot(totals):
                _add(builder, dot)
        with phases.loop(builder, others, totals) as (phase, totals):
            env &= phase
            for product, total in zip(found.products, totals, strict=True):
                env.values[product.fold] = promote(total, product.fold.dtype)
            sums = builder.group.partials and PartialSums(builder, (rows, cols), (row, col), dims)
            for write in builder.group.plain_writes:
                builder.write(sums.sharing(write, env) if sums else write, env, dims)
            if sums:
                sums.store([env])


def _used(builder: KernelBuilder, span: Span, tile: IndexEnv, grid: IndexEnv) -> Size:
    """How far along its dim a tile has points that are stored."""
    stop = stored_until(builder.group, span.axes, {x for x in grid.values if isinstance(x, Axis)})
    return filled(builder, span, stop, replace(tile, values=grid.values | tile.values))


def _add(builder: KernelBuilder, dot: Dot) -> None:
    """Adds a step's sum times any scale: in one step where the emitter takes that, else in two."""
    total = dot.tile
    if dot.scale is None or builder.schedule.takes_scaled_dots:
        builder.emit(dot)
        return
    summed_in = instruction_named(dot.instruction, builder.device).accumulator or dot.a.dtype
    part = builder.tile("block_sum", total.dims, summed_in)
    builder.emit(replace(dot, tile=part, fresh=True, scale=None))
    builder.emit(Assign(total, apply("fma", cast(part, total.dtype), dot.scale, total)))


def choose_instruction(builder: KernelBuilder, product: Product) -> tuple[Instruction, DType]:
    """The schedule's instruction where it can take the product, else the best that can."""
    choices = usable(product, builder.device, builder.group.tf32)
    return min(choices, key=lambda choice: choice[0].name != builder.schedule.instruction)


def operand(builder: KernelBuilder, side: Expr, env: IndexEnv, dtype: DType) -> Expr:
    """One side of a product, zero where `env` is not valid."""
    value = select(env.valid, substitute(side, env.values), const(0, side.dtype))
    value = machine(value, builder.group.approx_division, builder.device)
    return narrowed(masked_load(value) if any(not x.is_index for x in env.values) else value, dtype)
