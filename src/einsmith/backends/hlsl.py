"""The `hlsl` back end, which gives compute shaders for a program of the user's to build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einsmith.backends.portable import SourceBackend
from einsmith.devices.device import Device

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class HlslBackend(SourceBackend):
    name = "hlsl"
    instead = "webgpu"

    def families(self, device: Device) -> Sequence[Emitter]:
        from einsmith.codegen.simt.emitter import simt_emitter
        from einsmith.codegen.simt.hlsl import hlsl

        return [simt_emitter(hlsl())]
