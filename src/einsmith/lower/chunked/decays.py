"""A pre-pass that stores the products of each chunk's gates.

    within[I, J] = weight[J] * gate[J + 1] * ... * gate[I], or 0 where I < J

They are running products, so a gate may be zero, negative or large.
"""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.devices.device import Device
from einsmith.ir.build import apply, const, promote, select
from einsmith.ir.dtypes import DType
from einsmith.ir.expr import Axis, Expr, Read, Tensor, as_expr
from einsmith.ir.walk import substitute
from einsmith.lower.builder import KernelBuilder
from einsmith.lower.chunked.steps import ChunkSteps
from einsmith.lower.schedule import Schedule
from einsmith.lower.span import IndexEnv
from einsmith.lower.tile import Assign, Kernel
from einsmith.plan.group import Group, Write

_GPU_TILE = 1024
"""It gives a thread a whole vector to store, and so many columns for each gate that it computes."""
_GPU_RUN = 8
"""The gates that a thread loads at once."""


@dataclass(frozen=True)
class Decays:
    """Reads of tables over `chunk`, `row`, `column` and the batch that the gates vary along."""

    chunk: Axis
    row: Axis
    column: Axis
    within: Read
    needs_within: bool
    from_start: Read
    """The product of the gates up to the row's own."""
    to_end: Read
    """The last row of `within`, unrounded."""

    @staticmethod
    def of(name: str, group: Group, steps: ChunkSteps, operand: DType) -> Decays:
        """A pair of states has both its tables in the order of time, to read them alike."""
        form = steps.form
        chunk = Axis("chunk", steps.count)
        row, column = (Axis(f"{side} of the chunk", steps.size) for side in ("row", "column"))
        is_paired = group.chunked is not None and group.chunked.opposite is not None
        is_mirrored = is_paired and form.is_reversed
        varying = (form.gate.free | form.weight.free) - {form.time}
        outer = (chunk, *(axis for axis in group.axes if axis in varying))

        def table(role: str, dtype: DType, *inner: Axis) -> Read:
            axes = (*outer, *inner)
            tensor = Tensor.dense(f"{name} {role}", dtype, tuple(axis.extent for axis in axes))
            places = (as_expr(steps.size - 1 - axis) if is_mirrored else axis for axis in inner)
            return Read(tensor, (*outer, *places))

        # float16 would lose the products that are small.
        held = operand if operand is DType.BFLOAT16 else form.dtype
        tables = (
            table("decays", held, row, column),
            table("decays from start", form.dtype, row),
            table("decays to end", form.dtype, column),
        )
        return Decays(chunk, row, column, tables[0], is_paired or bool(form.query), *tables[1:])

    def kernel(self, steps: ChunkSteps, main: Schedule, device: Device) -> Kernel:
        form, size = steps.form, steps.size
        *outer, place = self.to_end.indices
        axes = (*(index for index in outer if isinstance(index, Axis)), self.column)
        *rows, last = range(len(axes))
        height = max(_GPU_TILE // size, 1) if device.is_gpu else 1
        schedule = type(main)("map", (*rows,), (last,), m=height, n=size, emitter=main.emitter)
        name, group = self.within.tensor.name, Group("map", axes, ())
        builder = KernelBuilder(name, group, schedule.as_helper_of(main), device)
        chunks, columns = builder.spans()
        dims, zero = chunks.dims + columns.dims, const(0, form.dtype)
        start = self.chunk * size
        with builder.grid(chunks, columns) as (others, down, across):
            env = others & chunks.env(down) & columns.env(across)
            # Neighbouring lanes store neighbours, in a mirrored table too.
            env.values[self.column] = substitute(place, env.values)
            weight = builder.value(steps.at(form.weight, start + self.column), env)
            weight = builder.let("weight", weight, dims)
            product = builder.let("product", zero, dims)
            running = builder.let("running", const(1, form.dtype), dims)
            # In Triton, a tile that a loop carries would change its layout for every store.
            run = (_GPU_RUN if main.emitter else size) if device.is_gpu else 1
            with builder.loop("rows", size // run) as turn:
                places = [env & IndexEnv({self.row: turn * run + at}) for at in range(run)]
                own = steps.at(form.gate, start + self.row, 1)
                # No compiler moves a load up past a store.
                gates = [builder.let("gate", builder.value(own, at), dims) for at in places]
                for at, gate in zip(places, gates, strict=True):
                    is_own, is_before = (
                        builder.value(apply(test, self.row, self.column), at)
                        for test in ("eq", "le")
                    )
                    builder.emit(
                        Assign(product, select(is_own, weight, apply("mul", product, gate)))
                    )
                    builder.emit(
                        Assign(running, select(is_before, apply("mul", running, gate), running))
                    )
                    if self.needs_within:
                        builder.write(_write(self.within, product), at, dims)
            at = env & IndexEnv({self.row: env.values[self.column]})
            builder.write(_write(self.from_start, running), at, dims)
            builder.write(_write(self.to_end, product), env, dims)
        return builder.kernel()


def _write(table: Read, value: Expr) -> Write:
    return Write(table.tensor, table.indices, promote(value, table.dtype))
