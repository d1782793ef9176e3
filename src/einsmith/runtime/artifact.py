"""The artifact: guards, buffers and a launch list. A launch plan and the store hold it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from einsmith.backends.driver import Binary
from einsmith.codegen.source import Descriptor, Source
from einsmith.ir.constants import ConstantTensor
from einsmith.ir.expr import Expr, Param, Sym, Tensor
from einsmith.ir.program import Limit
from einsmith.ir.walk import value_of
from einsmith.runtime.layout import Sizes, symbols_of

VENDOR_LANGUAGE = "aten"
"""That of a source which is a call of the vendor library."""


@dataclass(frozen=True)
class Artifact:
    """A built program. It holds no statements, and running it needs no compiler."""

    target: str
    """With its architecture, as in `cuda:sm_90`."""
    config: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: tuple[Param, ...]
    assumptions: tuple[Expr, ...]
    kernels: tuple[tuple[Source, Binary], ...]
    limits: tuple[Limit, ...] = ()

    @cached_property
    def arguments(self) -> tuple[Tensor, ...]:
        """The tensors that the caller gives addresses for: inputs, then the other outputs."""
        taken = {tensor.name for tensor in self.inputs}
        return self.inputs + tuple(tensor for tensor in self.outputs if tensor.name not in taken)

    @cached_property
    def symbols(self) -> list[Sym]:
        return symbols_of(self.arguments)

    @cached_property
    def written(self) -> frozenset[str]:
        """The names of the tensors that it writes, which include inputs that it updates."""
        stored = (tensor for source, _ in self.kernels for tensor in source.written)
        return frozenset(tensor.name for tensor in (*self.outputs, *stored))

    @cached_property
    def calls_vendor(self) -> bool:
        """Whether the vendor library does part of the work."""
        return any(source.language == VENDOR_LANGUAGE for source, _ in self.kernels)

    @cached_property
    def repeats(self) -> bool:
        """Whether some kernels are launched in a loop."""
        return any(source.repeat for source, _ in self.kernels)

    @property
    def hints(self) -> dict[str, int]:
        return {symbol.name: symbol.hint for symbol in self.symbols}

    def allows(self, sizes: Sizes) -> bool:
        return all(value_of(condition, sizes) for condition in self.assumptions)

    @cached_property
    def touched(self) -> tuple[Tensor, ...]:
        """The tensors that some kernel is given."""
        used = {tensor.name: tensor for source, _ in self.kernels for tensor in _tensors(source)}
        return tuple(used.values())

    @cached_property
    def scratch(self) -> tuple[Tensor, ...]:
        taken = {tensor.name for tensor in self.arguments}
        return tuple(tensor for tensor in self.touched if tensor.name not in taken)

    @cached_property
    def lifetimes(self) -> dict[str, tuple[int, int]]:
        """The first and last launch that touch each scratch tensor. A loop counts as a whole."""
        uses: dict[str, list[int]] = {}
        repeats = [source.repeat for source, _ in self.kernels]
        for position, (source, _) in enumerate(self.kernels):
            loop = (
                [at for at, each in enumerate(repeats) if each == source.repeat]
                if source.repeat
                else []
            )
            for tensor in _tensors(source):
                uses.setdefault(tensor.name, []).extend(loop or [position])
        uses |= {tensor.name: [0, len(self.kernels) - 1] for tensor in self.packed}
        return {t.name: (uses[t.name][0], uses[t.name][-1]) for t in self.scratch}

    @cached_property
    def packed(self) -> tuple[Tensor, ...]:
        """The scratch that pre-passes make of constants alone."""
        return tuple(tensor for tensor in self.scratch if isinstance(tensor, ConstantTensor))

    @cached_property
    def without_packing(self) -> Artifact:
        """Without those pre-passes. It takes what they made, after its other inputs."""
        packed = {tensor.name for tensor in self.packed}
        kernels = (k for k in self.kernels if packed.isdisjoint(t.name for t in k[0].written))
        return replace(self, inputs=self.inputs + self.packed, kernels=tuple(kernels))


def _tensors(source: Source) -> Iterator[Tensor]:
    for argument in source.arguments:
        if isinstance(argument, Tensor | Descriptor):
            yield argument if isinstance(argument, Tensor) else argument.tensor
