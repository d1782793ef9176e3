"""A bundle's small phases, each as a function in per-thread code that the whole block calls."""

from __future__ import annotations

from dataclasses import replace

from einsmith.codegen.hopper.writer import Writer
from einsmith.codegen.simt.dialect import INDENT
from einsmith.codegen.simt.emit import module_of
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.source import Argument, ErrorFlag
from einsmith.devices.device import Device
from einsmith.ir.expr import Expr, Tensor
from einsmith.lower.tile import If

_BLOCK = "es_block"


class Phases:
    def __init__(self, out: Writer, device: Device, warps: int) -> None:
        self.out, self.device, self.warps = out, device, warps
        self.functions: list[str] = []
        self._calls: dict[int, str] = {}

    def call(self, phase: If) -> None:
        if id(phase) not in self._calls:
            self._calls[id(phase)] = self._define(phase)
        self.out.line(self._calls[id(phase)])

    def _define(self, phase: If) -> str:
        out, schedule = self.out, SimtSchedule("reduce", warps=self.warps)
        kernel = replace(out.kernel, body=(phase,), schedule=schedule)
        dialect = replace(out.cuda, block=_BLOCK, pointer="{type}* {name}")
        module = module_of(kernel, self.device, dialect)
        out.helpers |= {each.name: each for each in module.helpers}
        name = f"es_phase_{len(self.functions)}"
        parameters = [f"unsigned {_BLOCK}", *map(dialect.parameter, module.parameters.values())]
        heading = f"ES_INLINE void {name}({', '.join(parameters)}) {{"
        shared = [INDENT + dialect.shared_array(each) for each in module.shared]
        self.functions.append("\n".join([heading, *shared, *module.lines, "}\n"]))
        block = out.index(kernel.block)
        return f"{name}({', '.join([block, *map(self._argument, module.parameters)])});"

    def _argument(self, argument: Argument) -> str:
        if isinstance(argument, Tensor):
            return self.out.buffer(argument).name
        if isinstance(argument, Expr):
            self.out.texts(argument)  # declares the kernel's parameter
            return self.out.names.of(argument, argument.name)
        name = self.out.names.of(ErrorFlag(), "faults")
        self.out.parameters[ErrorFlag()] = f"int* {name}"
        return name
