"""Printing a kernel of the tile IR as Triton."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from einsmith.codegen.gpu.tma_tiles import TmaTile, store_box
from einsmith.codegen.names import bare
from einsmith.codegen.source import ErrorFlag, Source
from einsmith.codegen.triton import operations
from einsmith.codegen.triton.helpers import definitions
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.codegen.triton.tails import masks_of
from einsmith.codegen.triton.values import (
    Order,
    Values,
    arranged,
    gather_order,
    shape_of,
)
from einsmith.codegen.triton.weave import Weave, weave
from einsmith.codegen.widths import printed_type
from einsmith.devices.device import Device
from einsmith.devices.instructions import instruction_named
from einsmith.ir.build import TRUE, apply, cast, const
from einsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from einsmith.ir.expr import Axis, Combine, Expr, as_expr
from einsmith.ir.linear import slope
from einsmith.ir.walk import find, hint, substitute, walk
from einsmith.lower import tile
from einsmith.lower.copies import copy_of
from einsmith.lower.tile import FLOAT8_RUN, Kernel, Step, Store, Tile, TileDim, dims_of
from einsmith.plan.cost import size_in_bytes

_HEADER = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
_WORTH_SPREADING, _MOST_SPREAD = 1 << 16, 4


def emit(kernel: Kernel, device: Device) -> Source:
    printer = _Printer(kernel, device)
    name = printer.names.fresh(f"{kernel.name}_kernel")
    overlaps = TritonSchedule.of(kernel.schedule).overlap and "pdl" in device.features
    printer.prologue(overlaps)
    printer.body(kernel.body)
    arguments = sorted(printer.arguments, key=lambda argument: isinstance(argument, Expr))
    parameters = ", ".join(printer.arguments[argument] for argument in arguments)
    function = "\n".join([f"@triton.jit\ndef {name}({parameters}):", *printer.lines, ""])
    written = kernel.written
    if kernel.copy:
        written = [copy_of(each, at) for each in written for at in range(hint(kernel.copy.extent))]
    return Source(
        name,
        "triton",
        "\n\n".join([_HEADER, *definitions(function), function]),
        tuple(arguments),
        tuple(written),
        kernel.block.extent,
        kernel.faults,
        TritonSchedule.of(kernel.schedule).warps,
        TritonSchedule.of(kernel.schedule).stages,
        overlaps,
        _spreading_bytes(kernel, device) if overlaps and kernel.merges else 0,
    )


def _spreading_bytes(kernel: Kernel, device: Device) -> int:
    """Shared memory that a launch asks for and never uses, to give each multiprocessor its share.

    A small grid that starts early would all go to the first multiprocessor that comes free.
    """
    each = -(-hint(kernel.block.extent) // device.units)
    is_heavy = sum(map(size_in_bytes, kernel.tensors)) >= _WORTH_SPREADING
    return device.local_bytes // (each + 1) if is_heavy and 0 < each <= _MOST_SPREAD else 0


def takes_batch(kernel: Kernel) -> bool:
    """Not with TMA, whose descriptors are no addresses."""
    return not TritonSchedule.of(kernel.schedule).tma


class _Printer(Values):
    def prologue(self, overlaps: bool) -> None:
        block = self.kernel.block
        first = operations.converted("tl.program_id(0)", INT32, printed_type(block), self.device)
        self.line(f"{self.names.of(block, 'block')} = {first}")
        for dim in find(TileDim, *tile.expressions(self.kernel.body)):
            self.line(f"{self.names.of(dim, dim.name)} = tl.arange(0, {dim.extent})")
        if overlaps:
            self.line("tl.extra.cuda.gdc_wait()")
            self.line("tl.extra.cuda.gdc_launch_dependents()")

    def body(self, steps: tuple[Step, ...]) -> None:
        for are_stores, run in groupby(steps, key=lambda step: isinstance(step, Store)):
            own = list(run)
            # No compiler moves a load up past a store, so neighbouring stores load first.
            for step in own if are_stores and len(own) > 1 else ():
                if isinstance(step, Store):
                    for load in find(tile.Load, step.value):
                        self.text(load, self._store_order(step))
            if are_stores and self._updates_jointly(own):
                self.line("tl.debug_barrier()  # another thread may have yet to load an old value")
            for step in own:
                self._step(step)

    def _updates_jointly(self, stores: list[Step]) -> bool:
        written = {step.tensor for step in stores if isinstance(step, Store)}
        loads = find(tile.Load, *tile.expressions(self.kernel.body)) if len(written) > 1 else ()
        return any(load.tensor in written for load in loads)

    def _load_first(self, steps: tuple[Step, ...]) -> None:
        """No load moves up past a fold's barrier, and a turn would wait for memory after each."""
        if not all(isinstance(step, tile.Assign | tile.Reduce | Store) for step in steps):
            return
        for step in steps:
            if isinstance(step, tile.Reduce):
                order = _order_in(step.value, (*step.tile.dims, step.dim))
            elif isinstance(step, tile.Assign | Store):
                order = self._store_order(step) if isinstance(step, Store) else step.tile.dims
            for load in find(tile.Load, *tile.operands(step)):
                if load not in self.changing:
                    self.text(load, order)

    def _block(self, heading: str, steps: tuple[Step, ...]) -> None:
        self.line(heading)
        self.enter()
        if self.kernel.schedule.turns > 1:
            self._load_first(steps)
        self.body(steps)
        if not steps:
            self.line("pass")
        self.leave()

    def _set(self, variable: Tile, text: str) -> None:
        self.line(f"{self.names.of(variable, variable.name)} = {bare(text)}")
        self.forget()

    def _step(self, step: Step) -> None:
        match step:
            case tile.Bind(axis, value):
                text = bare(self.typed(value, (), printed_type(axis)))
                self.line(f"{self.names.of(axis, axis.name)} = {text}")
                if axis is self.kernel.copy:
                    self._choose_addresses(axis)
            case tile.Assign(variable, value):
                self._set(variable, self.whole(value, variable.dims))
            case tile.Reduce() | tile.Scan():
                self._fold(step)
            case tile.Sort(variable, value):
                terms = bare(self.whole(value, variable.dims))
                self._set(variable, f"tl.sort({terms}, descending=True)")
            case tile.Dot():
                self._dot(step)
            case tile.Store():
                self._store(step)
            case tile.Check(failed, dims, code):
                word = self.argument(ErrorFlag(), "faults")
                word += f" + tl.zeros({shape_of(dims)}, tl.int32)" * bool(dims)
                self.line(f"tl.store({word}, {code}, mask={bare(self.whole(failed, dims))})")
            case tile.Barrier():
                self.line("tl.debug_barrier()")
            case tile.Loop():
                self._loop(step)
            case tile.If(condition, steps):
                self._block(f"if {bare(self.typed(condition, ()))}:", steps)

    def _choose_addresses(self, copy: Axis) -> None:
        number = self.names.of(copy, copy.name)
        for tensor in self.kernel.tensors:
            copies = (copy_of(tensor, at) for at in range(hint(copy.extent)))
            first, *others = (self.argument(each, each.name) for each in copies)
            chosen = self.chosen[tensor] = self.variable(first, tensor.name)
            for at, other in enumerate(others, 1):
                self.line(f"{chosen} = tl.where({number} == {at}, {other}, {chosen})")

    def _loop(self, loop: tile.Loop) -> None:
        dtype, stages = printed_type(loop.axis), TritonSchedule.of(self.kernel.schedule).stages
        parts = [bare(self.loose(as_expr(end), (), dtype)) for end in (loop.start, loop.stop)]
        inner = list(tile.steps(loop.body))
        parts += [str(loop.step)] * (loop.step != 1)
        parts += [f"loop_unroll_factor={loop.unroll}"] * (loop.unroll > 1)
        if not any(isinstance(step, tile.Dot) for step in inner):
            # A product's stages are its own. They would only multiply the code that repairs it.
            is_repair = any(isinstance(step, tile.Dot) for step in tile.steps(self.kernel.body))
            parts += [f"num_stages={stages}"] * (stages > 1 and not is_repair)
        elif loop.persistent and self.kernel.schedule.skeleton == "contract":
            parts += ["flatten=True"] * self._is_worth_flattening(inner)
        name = self.names.of(loop.axis, loop.axis.name)
        self._block(f"for {name} in tl.range({', '.join(parts)}):", loop.body)

    def _is_worth_flattening(self, inner: list[Step]) -> bool:
        """One flat loop prefetches across tiles, but works out gathered addresses at every step."""
        operands = (e for step in inner if isinstance(step, tile.Dot) for e in (step.a, step.b))
        are_cheap = all(
            self.box(load.tensor, load.indices, load.mask, dims_of(load))
            or all(slope(load.offset, dim) is not None for dim in dims_of(load))
            for load in find(tile.Load, *operands)
        )
        return are_cheap and any(isinstance(step, tile.Loop) for step in inner)

    def _fold(self, step: tile.Reduce | tile.Scan) -> None:
        is_scan = isinstance(step, tile.Scan)
        order = _order_in(step.value, step.tile.dims + (step.dim,) * (not is_scan))
        text, is_bool = self.whole(step.value, order), step.tile.dtype is BOOL
        function = "tl.associative_scan" if is_scan else "tl.reduce"
        source = f"{text}.to(tl.int32)" if is_bool else bare(text)
        if self.kernel.schedule.skeleton == "scan" and not is_scan and step.tile.dtype.is_float:
            # Triton crashes on a loop that carries a bare load's fold, and drops it at the end.
            one, zero = (self.typed(const(value, step.tile.dtype), ()) for value in (1.0, -0.0))
            source = f"tl.fma({source}, {one}, {zero})"
        text = f"{function}({source}, {order.index(step.dim)}, _{step.combine.value})"
        own = tuple(dim for dim in order if dim in step.tile.dims)
        self._set(step.tile, arranged(f"({text} != 0)" if is_bool else text, own, step.tile.dims))

    def _dot(self, dot: tile.Dot) -> None:
        rows, cols = dot.tile.dims
        is_tf32 = instruction_named(dot.instruction, self.device).is_tf32
        operand = self._as_tf32 if is_tf32 else self.whole
        parts = [operand(dot.a, (rows, dot.k)), operand(dot.b, (dot.k, cols))]
        if dot.a.dtype is FLOAT64 and "mma" in self.device.features and self._has_narrow_tensor():
            # Triton lays an operand out for its narrowest load, which float64's unit cannot take.
            parts = [f"_opaque({bare(part)})" for part in parts]
        parts += [self.names.of(dot.tile, dot.tile.name)] * (not dot.fresh)
        if dot.a.dtype is FLOAT32:
            parts.append(f'input_precision="{"tf32" if is_tf32 else "ieee"}"')
        if dot.a.dtype.is_float and dot.a.dtype.bits == 8:
            parts.append(f"max_num_imprecise_acc={min(dot.k.extent, FLOAT8_RUN)}")
        if dot.tile.dtype is not FLOAT32:
            parts.append(f"out_dtype={operations.type_name(dot.tile.dtype, self.device)}")
        self._set(dot.tile, f"tl.dot({', '.join(map(bare, parts))})")

    def _as_tf32(self, value: Expr, order: Order) -> str:
        """Rounded to nearest. The matrix unit truncates, which would bias every product."""
        if isinstance(value, tile.Load) and (box := self.load_box(value)):
            text = self.boxed(box.rounded_to_tf32(), order)
            return self.variable(text, f"{value.tensor.name}_tile")
        return f"_to_tf32({bare(self.whole(value, order))})"

    def _has_narrow_tensor(self) -> bool:
        return any(tensor.dtype.itemsize < 4 for tensor in self.kernel.tensors)

    def _store_order(self, store: Store) -> Order:
        return gather_order(store.dims, store.offset) or _order_in(store.value, store.dims)

    def _store(self, store: Store) -> None:
        order, dtype = self._store_order(store), store.tensor.dtype
        is_plain = (
            store.combine is None
            and not store.shared
            and TritonSchedule.of(self.kernel.schedule).stores_boxes
        )
        if is_plain and "tma" in self.device.features and (box := store_box(store)):
            order = _order_in(store.value, order)
            text = arranged(self.whole(store.value, order), order, box.dims)
            for part, own in self._halves(text, box):
                part += f".reshape({list(own.descriptor.block)})" * (len(own.corner) > 2)
                self.line("{}.store({}, {})".format(*self.through(own), bare(part)))
        else:
            if store.combine is None and (woven := weave(store)):
                store = self._rewoven(store, woven)
                order = self._store_order(store)
            address = self.address(store.tensor, store.offset, order, set(order))
            masks = [
                "" if each is TRUE else f", mask={bare(self.typed(each, order))}"
                for each in (masks_of(store) if store.combine is None else [store.mask])
            ]
            if store.combine is None:
                value = self.typed(store.value, order, DType.INT8 if dtype is BOOL else dtype)
                if len(masks) > 1:
                    address, value = self.variable(address, "address"), self.variable(value, "t")
                for mask in masks:
                    self.line(f"tl.store({address}, {bare(value)}{mask})")
            else:
                self._merge(
                    store, store.combine, self.variable(address, "address"), masks[0], order
                )

    def _halves(self, text: str, box: TmaTile) -> list[tuple[str, TmaTile]]:
        """A tile that leaves in two halves needs half the shared memory on its way."""
        (rows, cols), (*outer, side) = box.dims, box.descriptor.block
        is_wide = side == cols.extent and side * box.descriptor.tensor.dtype.itemsize >= 128
        if TritonSchedule.of(self.kernel.schedule).tma != "halves" or not is_wide:
            return [(text, box)]
        names = self.names.fresh("left"), self.names.fresh("right")
        pairs = f"tl.trans({text}.reshape({rows.extent}, 2, {side // 2}), 0, 2, 1)"
        self.line(f"{', '.join(names)} = tl.split({pairs})")
        half = replace(box, descriptor=replace(box.descriptor, block=(*outer, side // 2)))
        beyond = (*box.corner[:-1], as_expr(box.corner[-1] + side // 2))
        return [(names[0], half), (names[1], replace(half, corner=beyond))]

    def _rewoven(self, store: Store, woven: Weave) -> Store:
        """The same store, from a tile rearranged so that its last dim runs through memory."""
        (other, dim), (high, run) = woven.old, woven.new
        sides = other.extent, high.extent, dim.extent // high.extent
        text = f"{self.whole(store.value, woven.old)}.reshape{sides}"
        value = Tile("woven", woven.new, store.value.dtype)
        self._set(value, f"tl.trans({text}, 1, 0, 2).reshape({high.extent}, {run.extent})")
        for each in woven.new:
            self.line(f"{self.names.of(each, each.name)} = tl.arange(0, {each.extent})")
        *indices, mask = (substitute(expr, woven.places) for expr in (*store.indices, store.mask))
        return replace(store, indices=tuple(indices), value=value, dims=woven.new, mask=mask)

    def _merge(self, store: Store, combine: Combine, address: str, mask: str, order: Order) -> None:
        dtype, value = store.tensor.dtype, bare(self.whole(store.value, order))
        if store.shared and dtype.is_float and combine is not Combine.SUM:
            kinds = f"tl.int{dtype.bits}, tl.uint{dtype.bits}, {combine is Combine.MAX}"
            self.line(
                f"_atomic_extreme({address}, {value}, {self.whole(store.mask, order)}, {kinds})"
            )
        elif store.shared:
            self.line(f'tl.atomic_{combine.value}({address}, {value}{mask}, sem="relaxed")')
        else:
            old, new = (Tile(name, order, dtype) for name in ("old", "new"))
            loaded = f"tl.load({address}{mask})"
            self._set(old, f"({loaded} != 0)" if dtype is BOOL else loaded)
            self._set(new, value)
            merged = apply(combine.value, cast(old, dtype.computed), cast(new, dtype.computed))
            merged = cast(merged, dtype)
            self.changing.update(walk(merged))
            text = self.typed(merged, order, DType.INT8 if dtype is BOOL else dtype)
            self.line(f"tl.store({address}, {bare(text)}{mask})")
            self.line("tl.debug_barrier()  # another thread may read this element next")


def _order_in(value: Expr, dims: Order) -> Order:
    """`dims`, in the order of a tile in `value` that has them all, so that none is transposed."""
    tiles = (each.dims for each in find(Tile, value) if set(each.dims) == set(dims))
    return next(tiles, dims)
