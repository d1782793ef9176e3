"""The provider of Composable Kernel's products and convolutions, on AMD Instinct GPUs."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from einsmith.ir.program import Program
from einsmith.providers.ck.calls import CkCall, CkConfig, CkProgram
from einsmith.providers.library import LibraryProvider, require_config_version


class CkProvider(LibraryProvider[CkConfig]):
    name = CkConfig.provider
    builds_slowly = True

    @staticmethod
    def read(fields: dict[str, Any]) -> CkConfig:
        require_config_version(fields, CkConfig.VERSION)
        return CkConfig.from_fields(fields)

    @cached_property
    def _program(self) -> CkProgram:
        return CkProgram(self.compiler.program, self.compiler.device)

    def find_configs(self) -> list[CkConfig]:
        return self._program.configs()

    def stages(self, config: CkConfig) -> list[Program | CkCall]:
        return self._program.stages(config)
