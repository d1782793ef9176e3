"""Prints a kernel of the tile IR as the code of one thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TypeAlias

from einsmith.codegen.resources import require, threads_of
from einsmith.codegen.simt import collective, products
from einsmith.codegen.simt.collective import Totals
from einsmith.codegen.simt.dialect import UINT32, BufferParameter, Dialect, Module
from einsmith.codegen.simt.layout import Layout, Lead, home, sorted_dims
from einsmith.codegen.simt.limits import residents, shared_limit
from einsmith.codegen.simt.memory import fetch, store
from einsmith.codegen.simt.overlap import awaits, overlaps, printer_for
from einsmith.codegen.simt.scalars import held_type
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.sorting import BitonicSort, sort_layout
from einsmith.codegen.simt.stretches import at_run_ends
from einsmith.codegen.simt.threads import Registers, Threads
from einsmith.codegen.source import ErrorFlag, Source
from einsmith.devices.device import Device
from einsmith.ir.build import apply
from einsmith.ir.dtypes import BOOL, INT32
from einsmith.ir.expr import Combine, Expr
from einsmith.ir.walk import find
from einsmith.lower import tile
from einsmith.lower.peeling import mapped
from einsmith.lower.tile import Kernel, Step

Reducer: TypeAlias = Callable[[Threads, Totals, Layout, int], None]
"""Merges the threads' totals of some reductions, in so many spare bytes of shared memory."""


def module_of(kernel: Kernel, device: Device, dialect: Dialect) -> Module:
    return print_kernel(Threads(kernel, device, dialect), collective.reduce)


def print_kernel(out: Threads, reduce: Reducer) -> Module:
    """The printer's kernel, after any lines that it holds already."""
    kernel, device, dialect = out.kernel, out.device, out.dialect
    name = out.names.fresh(f"{kernel.name}_kernel")
    for axis, text in ((out.thread, dialect.thread), (kernel.block, dialect.block)):
        value = dialect.convert(text, UINT32, held_type(axis))
        if axis is kernel.block and SimtSchedule.of(kernel.schedule).backwards:
            value = dialect.infix("sub", out.index(axis.extent - 1, axis), value, held_type(axis))
        out.line(dialect.declare(out.text(axis), held_type(axis), value))
    _print_parts(out, kernel.body, reduce)
    # Buffers come before scalars.
    arguments = sorted(out.parameters, key=lambda argument: isinstance(argument, Expr))
    return Module(
        name=name,
        parameters={argument: out.parameters[argument] for argument in arguments},
        shared=tuple(out.shared.values()),
        threads=out.count,
        lines=tuple(out.lines),
        helpers=tuple(out.helpers.values()),
        residents=residents(kernel, device),
    )


def emit(kernel: Kernel, device: Device, dialect: Dialect) -> Source:
    out = printer_for(kernel, device, dialect)
    return source_of(print_kernel(out, collective.reduce), kernel, device, out.dialect)


def source_of(module: Module, kernel: Kernel, device: Device, dialect: Dialect) -> Source:
    taken = sum(buffer.size * buffer.dtype.itemsize for buffer in module.shared)
    source = Source(
        name=module.name,
        language=dialect.language,
        text=dialect.module(module),
        arguments=tuple(module.parameters),
        written=tuple(tensor for tensor in kernel.written if tensor not in kernel.local),
        blocks=kernel.block.extent,
        faults=kernel.faults,
        warps=SimtSchedule.of(kernel.schedule).warps,
        overlaps=overlaps(kernel, device, dialect),
        static_shared=taken,
    )
    threads_of(source, device)
    require(source, device, "bytes of shared memory", taken, shared_limit(device))
    return source


def _print_parts(out: Threads, body: tuple[Step, ...], reduce: Reducer) -> None:
    """Prints a kernel's body. Kernels that were joined into one launch each get their own
    layout."""
    if not all(isinstance(step, tile.If | tile.Bind) for step in body):
        part = _Part(out, body, reduce)
        part.body(part.steps)
        return
    for step in body:
        fetch(out, {}, *tile.operands(step))
        if isinstance(step, tile.Bind):
            out.bind(step.axis, step.value)
        elif isinstance(step, tile.If):
            with out.when(out.local(step.condition, {}, {}), always=True):
                _print_parts(out, step.body, reduce)


class _Part:
    """Steps that share one layout."""

    def __init__(self, out: Threads, body: tuple[Step, ...], reduce: Reducer) -> None:
        self.out, self._reduce = out, reduce
        limit = shared_limit(out.device)
        folds = any(isinstance(step, tile.Reduce | tile.Scan) for step in tile.steps(body))
        self.room = products.room_for(body, limit - folds * collective.least_bytes(out.count))
        self.steps = products.in_slices(body, self.room)
        self.spare = limit - products.bytes_taken(self.steps, self.room) - out.local_bytes
        s = SimtSchedule.of(out.kernel.schedule)
        multiplies = any(isinstance(step, tile.Dot) for step in tile.steps(body))
        run_bytes = out.dialect.product_run_bytes if multiplies else out.dialect.run_bytes
        self.layout = home(self.steps, out.count, run_bytes, Lead(s.run, s.lanes))
        for step in (step for step in body if isinstance(step, tile.Sort)):
            self.layout = sort_layout(step, out.count)
        if s.run > 1:
            self.steps = mapped(self.steps, partial(at_run_ends, layout=self.layout))
        self._has_waited = False
        self._totals: Totals = {}
        self._scanned: dict[tuple[object, ...], Registers] = {}
        """The total that the last scan computed, which a reduction of the same tile reuses."""

    def body(self, steps: tuple[Step, ...]) -> None:
        for kind, run in groupby(steps, key=type):
            own = tuple(run)
            if kind is tile.Store:  # no compiler moves a load up past a store
                fetch(self.out, self.layout, *tile.expressions(own))
            for step in own:
                had_waited = self._has_waited
                self._has_waited = had_waited or awaits(self.out, step)
                self._step(step)
                self._has_waited = had_waited
            self._merge_totals()

    def _merge_totals(self) -> None:
        """Independent reductions are merged together, so that none keeps its terms waiting."""
        if self._totals:
            self._reduce(self.out, self._totals, self.layout, self.spare)
        self._totals = {}

    def _step(self, step: Step) -> None:
        out, layout = self.out, self.layout
        if any(each.tile in find(tile.Tile, *tile.operands(step)) for each in self._totals):
            self._merge_totals()
        if not isinstance(step, tile.Dot):
            fetch(out, layout, *tile.operands(step))
        if isinstance(step, tile.Assign | tile.Reduce | tile.Store):
            out.hoist(step.value, layout)
        match step:
            case tile.Bind(axis, value):
                out.bind(axis, value)
            case tile.Assign(variable, value):
                self._scanned = {k: own for k, own in self._scanned.items() if k[0] is not variable}
                out.assign_tile(variable, value, layout)
            case tile.Reduce(variable, combine, value, dim):
                if whole := self._scanned.pop((value, combine, dim), None):
                    out.hold(variable, layout, whole)
                else:
                    self._totals[step] = collective.thread_totals(out, step, layout)
            case tile.Scan(_, combine, value, dim):
                whole = collective.scan(out, step, layout, self.spare)
                is_variable = isinstance(value, tile.Tile)
                self._scanned = {(value, combine, dim): whole} if is_variable else {}
            case tile.Sort():
                BitonicSort(out, step, layout, self.spare).run()
            case tile.Dot():
                products.FmaProducts(out, [step], layout).once()
            case tile.Store():
                store(out, step, layout)
            case tile.Barrier():
                out.line(out.dialect.barrier)
            case tile.Check():
                self._check(step)
            case tile.Loop() if dots := products.pipelined(step, self.room):
                products.FmaProducts(out, dots, layout, copies=2).looped(step)
            case tile.Loop():
                with out.looping(step.axis, step.start, step.stop, step.step, step.unroll):
                    self.body(step.body)
            case tile.If(condition, steps):
                with out.when(out.local(condition, layout, {}), always=True):
                    self.body(steps)

    def _check(self, check: tile.Check) -> None:
        """Sets the error flag by an atomic max, so that every run reports the same fault."""
        out, dialect = self.out, self.out.dialect
        word = BufferParameter(
            out.names.of(ErrorFlag(), "faults"), INT32, written=True, atomic=True
        )
        out.parameters[ErrorFlag()] = word
        failed = out.allocate("failed", BOOL, {}).flat(0)
        with out.over(sorted_dims(check.failed), self.layout) as at:
            out.set(failed, apply("or", failed, out.local(check.failed, self.layout, at)))
        with out.when(failed):
            place, code = (dialect.literal(each, INT32) for each in (0, check.code))
            out.line(*dialect.atomic(word, place, code, Combine.MAX))
