"""Triton's compiler, one stage at a time.

`triton.compile` runs the same stages, but first hashes its own 400 MB library, and writes each
stage to a cache of its own.
"""

from __future__ import annotations

import linecache
import threading
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

from einsmith.backends.cuda.ptxas import ptxas_for
from einsmith.backends.cuda.resources import capability
from einsmith.backends.cuda.signature import divisibility, triton_type
from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError

_FILE = "<kernel>"
_parsing = threading.Lock()
"""Guards `linecache`, and `ast.parse`, which Python 3.11 cannot run in two threads at once."""


class TritonCompilation:
    """One kernel on its way from source to machine code."""

    def __init__(self, source: Source, device: Device, options: dict[str, Any]) -> None:
        if triton.knobs.runtime.interpret:
            raise TargetError(
                "Triton cannot compile while TRITON_INTERPRET is set; unset it, and use the"
                " target cuda:interpreter to run without a GPU"
            )
        if device.target == "cuda":
            from triton.backends.nvidia.compiler import ptx_get_version  # which ROCm's may lack

            target = GPUTarget("cuda", capability(device), device.warp)
            options = options | {"ptx_version": ptx_get_version(ptxas_for(device).version)}
        else:
            target = GPUTarget("hip", device.arch, device.warp)
        backend = make_backend(target)
        parsed = backend.parse_options(
            {**options, "num_warps": source.warps, "num_stages": source.stages}
        )
        function = _define(source)
        pairs = list(zip(function.arg_names, source.arguments, strict=True))
        program = ASTSource(
            function,
            signature={name: triton_type(argument, device) for name, argument in pairs},
            attrs={
                (position,): [["tt.divisibility", divisibility(argument)]]
                for position, argument in enumerate(source.arguments)
                if divisibility(argument) > 1
            },
        )
        self._context = ir.context()
        ir.load_dialects(self._context)
        backend.load_dialects(self._context)
        self._stages: dict[str, Any] = {}
        backend.add_stages(self._stages, parsed, program.language)
        self.metadata: dict[str, Any] = {"target": target, **vars(parsed)}
        with _parsing:
            self._code = program.make_ir(
                target,
                parsed,
                backend.get_codegen_implementation(parsed),
                backend.get_module_map(),
                self._context,
            )

    def advance(self, stage: str) -> Any:
        """Runs the stages up to and including `stage`, and gives what that one made."""
        for name in list(self._stages):
            self._code = self._stages.pop(name)(self._code, self.metadata)
            if name == stage:
                return self._code
        raise ValueError(f"no stage named {stage} is left")


def _define(source: Source) -> Any:
    """The kernel as a Triton function. Its decorator reads the text back through `linecache`."""
    namespace: dict[str, Any] = {"__name__": "kernel"}
    code = compile(source.text, _FILE, "exec", dont_inherit=True)
    with _parsing:
        linecache.cache[_FILE] = (len(source.text), None, source.text.splitlines(True), _FILE)
        try:
            exec(code, namespace)
        finally:
            linecache.cache.pop(_FILE, None)
    return namespace[source.name]
