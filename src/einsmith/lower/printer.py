"""A kernel's tile IR as text."""

from __future__ import annotations

from einsmith.ir.build import TRUE
from einsmith.ir.expr import Expr, as_expr
from einsmith.ir.printer import Printer, fold_name, identifier
from einsmith.ir.walk import find
from einsmith.lower import tile


def print_kernel(kernel: tile.Kernel) -> str:
    printer = _TilePrinter(kernel.faults)
    arguments = ", ".join(map(printer.declaration, kernel.tensors))
    printer.line(f"kernel {identifier(kernel.name)}({arguments})")
    if dimensions := find(tile.TileDim, *tile.expressions(kernel.body)):
        printer.line(f"tile {printer.ranges(dimensions)}")
    printer.block(f"parallel for {printer.ranges([kernel.block])}", kernel.body)
    return printer.text()


class _TilePrinter(Printer):
    def __init__(self, faults: tuple[str, ...]) -> None:
        super().__init__()
        self._faults = faults
        self._declared: set[tile.Tile] = set()

    def atom(self, node: Expr, children: list[str]) -> str:
        match node:
            case tile.Tile(name):
                return identifier(name)
            case tile.Load(tensor, _, mask, other):
                *indices, test = children
                read = f"{identifier(tensor.name)}[{', '.join(indices)}]"
                return (
                    read if mask is TRUE else f"load({read} if {test} else {self.atom(other, [])})"
                )
        return super().atom(node, children)

    def block(self, heading: str, body: tuple[tile.Step, ...]) -> None:
        self.line(f"{heading}:")
        self.depth += 1
        outer = set(self._declared)
        for step in body:
            self._step(step)
        self._declared = outer
        self.depth -= 1

    def _assign(self, variable: tile.Tile, value: str, operator: str = "=") -> None:
        target = identifier(variable.name)
        if variable not in self._declared:
            shape = ", ".join(identifier(each.name) for each in variable.dims)
            target += f": {variable.dtype}[{shape}]"
        self._declared.add(variable)
        self.line(f"{target} {operator} {value}")

    def _step(self, step: tile.Step) -> None:
        match step:
            case tile.Bind(axis, value):
                self.line(f"{identifier(axis.name)} = {self.values(value)[0]}")
            case tile.Assign(variable, value):
                self._assign(variable, self.values(value)[0])
            case tile.Reduce() | tile.Scan():
                name = "running_" * isinstance(step, tile.Scan) + fold_name(step.combine)
                term, along = self.values(step.value, step.dim)
                self._assign(step.tile, f"{name}({term} along {along})")
            case tile.Sort(variable, value, dim):
                self._assign(variable, "sorted({} along {})".format(*self.values(value, dim)))
            case tile.Merge(variable, combine, value, _, sharer):
                term, among = self.values(value, sharer)
                self._assign(variable, f"{fold_name(combine)}({term} for each {among})")
            case tile.Dot():
                left, right, along = self.values(step.a, step.b, step.k)
                name = f"distance_{step.power}" if step.power else step.instruction
                product = f"{name}({left}, {right} along {along})"
                product += f" * ({self.values(step.scale)[0]})" if step.scale else ""
                self._assign(step.tile, product, "=" if step.fresh else "+=")
            case tile.Store(tensor, indices, value, _, mask, combine, shared):
                self.store(
                    tensor, indices, value, mask, combine, "atomic" * bool(shared and combine)
                )
            case tile.Check(failed, _, code):
                self.check(failed, self._faults[code - 1])
            case tile.Barrier():
                self.line("barrier")
            case tile.If(condition, body):
                self.block(f"if {self.values(condition)[0]}", body)
            case tile.Loop(axis, start, stop, body):
                limits = self.values(as_expr(start), as_expr(stop))
                limits = limits[start == 0 and step.step == 1 :] + [str(step.step)] * (
                    step.step > 1
                )
                heading = f"for {identifier(axis.name)} in range({', '.join(limits)})"
                self.block(heading + f" unroll {step.unroll}" * (step.unroll > 1), body)
