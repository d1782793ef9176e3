"""The provider of PyTorch's products, convolutions and attention: cuBLAS, cuDNN, MKL, oneDNN."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from einsmith.ir.program import Program
from einsmith.providers.aten.stages import AtenConfig, stages
from einsmith.providers.aten.terms import Unfit
from einsmith.providers.library import LibraryProvider, require_config_version
from einsmith.runtime.vendor import VendorCall


class AtenProvider(LibraryProvider[AtenConfig]):
    name = AtenConfig.provider

    @staticmethod
    def read(fields: dict[str, Any]) -> AtenConfig:
        require_config_version(fields, AtenConfig.VERSION)
        return AtenConfig.from_fields(fields)

    def find_configs(self) -> list[AtenConfig]:
        """One for each distinct list of stages."""
        if find_spec("torch") is None:
            raise Unfit("it needs PyTorch: pip install torch")
        if (target := self.compiler.device.target) not in ("cpu", "cuda", "rocm"):
            raise Unfit(f"PyTorch cannot reach the memory of {target}")
        found: dict[AtenConfig, object] = {}
        reasons = []
        for config in AtenConfig.every():
            try:
                if (own := self.stages(config)) not in found.values():
                    found[config] = own
            except Unfit as unfit:
                reasons.append(str(unfit))
        if not found:
            raise Unfit(reasons[0])
        return list(found)

    def stages(self, config: AtenConfig) -> list[Program | VendorCall]:
        return stages(self.compiler.program, self.compiler.device, config)
