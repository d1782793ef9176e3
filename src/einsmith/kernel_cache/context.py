"""Where kernels run, and the options that they are built under."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from einsmith.backends.driver import Driver
from einsmith.backends.registry import device_for, driver_for
from einsmith.compiler.build import compiler_stamp
from einsmith.devices.device import Device

_GENERATED = ("generated",)


@dataclass(frozen=True)
class BuildContext:
    target: str
    index: int
    device: Device
    providers: tuple[str, ...] = _GENERATED
    tf32: bool = False
    deterministic: bool = False
    front_ends: ClassVar[tuple[str, ...]] = ("ops", "graph", "torch", "onnx")
    """The packages that make its programs."""

    @staticmethod
    def on(target: str, index: int = 0, **options: Any) -> BuildContext:
        """The device need not be present, if the target names its architecture."""
        return BuildContext(target, index, device_for(target, index), **options)

    @property
    def driver(self) -> Driver:
        return driver_for(self.target, self.index)

    @cached_property
    def stamp(self) -> str:
        return compiler_stamp(self.device, self.front_ends)

    @property
    def recorded(self) -> dict[str, Any]:
        """The options under which a tuning record holds. This is a stored format."""
        return {
            "providers": sorted(self.providers),
            "tf32": self.tf32,
            "deterministic": self.deterministic,
        }

    @cached_property
    def without_libraries(self) -> BuildContext:
        from einsmith.providers.selection import without_libraries

        return replace(self, providers=without_libraries(self.providers) or _GENERATED)
