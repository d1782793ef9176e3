"""Providers whose library takes some statements, with generated kernels for the others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from textwrap import indent
from typing import Protocol

from einsmith.codegen.source import Source, SourceModule
from einsmith.compiler.pipeline import Compiler
from einsmith.errors import ProgramError, TargetError
from einsmith.ir.expr import Tensor
from einsmith.ir.program import Program
from einsmith.providers.provider import ConfigT, Provider


class LibraryCall(Protocol):
    """Its `str` describes it in `explain`."""

    def source(self) -> Source: ...


class LibraryProvider(Provider[ConfigT]):
    @abstractmethod
    def find_configs(self) -> Sequence[ConfigT]:
        """Raises a `TargetError` that says why, where the library cannot serve."""

    @abstractmethod
    def stages(self, config: ConfigT) -> Sequence[Program | LibraryCall]:
        """The program in launch order. Raises a `TargetError` where the config does not fit."""

    @cached_property
    def _found(self) -> tuple[Sequence[ConfigT], str | None]:
        try:
            return self.find_configs(), None
        except TargetError as error:
            return (), str(error)

    def configs(self) -> Sequence[ConfigT]:
        return self._found[0]

    def refusal(self, name: str) -> str | None:
        return self._found[1]

    def _stages(self, config: ConfigT) -> list[Compiler | LibraryCall]:
        if reason := self.refusal(self.name):
            raise ProgramError(f"the config is for the provider {self.name!r}, but {reason}")
        try:
            stages = self.stages(config)
        except TargetError as error:
            raise ProgramError(f"the config does not fit this program: {error}") from None
        device = self.compiler.device
        return [Compiler(s, device, self.allowed) if isinstance(s, Program) else s for s in stages]

    def generate(self, config: ConfigT) -> SourceModule:
        launches: list[Source] = []
        for stage in self._stages(config):
            if isinstance(stage, Compiler):
                launches += stage.generate(stage.default()).launches
            else:
                launches.append(stage.source())
        tensors = {
            each for source in launches for each in source.arguments if isinstance(each, Tensor)
        }
        distinct = {(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors}
        if len({tensor.name for tensor in tensors}) < len(distinct):
            raise ProgramError("two stages around the library's calls name their scratch alike")
        return SourceModule(self.compiler.program, tuple(launches))

    def explain(self, config: ConfigT) -> str:
        lines = []
        for stage in self._stages(config):
            if isinstance(stage, Compiler):
                names = ", ".join(tensor.name for tensor in stage.program.outputs)
                lines += [f"generated for {names}:", indent(stage.explain(stage.default()), "  ")]
            else:
                lines.append(f"vendor library: {stage}")
        return "\n".join(lines)


def require_config_version(fields: dict[str, object], known: int) -> None:
    if (version := fields.get("version", known)) != known:
        raise ProgramError(f"the config has version {version!r}; this Einsmith reads {known}")
