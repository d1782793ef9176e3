"""A back end: all that Einsmith must be told of one kind of device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from einsmith.backends.driver import Builder, Driver
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.errors import TargetError

if TYPE_CHECKING:
    from einsmith.codegen.emitter import Emitter


class Backend:
    """Made once, with no arguments. Its module must import quickly and with no device present."""

    name: str
    """The target's name, which is also the `target` of its devices."""

    def profile(self, arch: str) -> Device:
        """The device that `name:arch` stands for, which need not be present."""
        return load_profile(self.name, arch)

    def detect(self, index: int) -> Device:
        """The device that `name` alone stands for."""
        return self.driver("", index).device

    def families(self, device: Device) -> Sequence[Emitter]:
        """The emitters that serve the device. The first that can be built gives the defaults."""
        from einsmith.codegen.triton.emitter import TRITON

        return [TRITON]

    def builders(self, device: Device) -> Mapping[str, Builder]:
        """A builder for each `Source.language`."""
        raise NotImplementedError

    def open(self, index: int) -> Driver:
        """Opens a device that is present. A `TargetError` says what is missing."""
        raise TargetError(f"{self.name} kernels can be built but not run: use explain or source")

    def require_runnable(self, made_for: Device, present: Device) -> None:
        """Raises unless `present` can run code that was built for `made_for`."""
        if made_for.arch != present.arch:
            raise cannot_run(made_for, present, f"is {present.arch}")

    def driver(self, arch: str, index: int) -> Driver:
        """The one driver of a device that is present and can run code made for `arch`."""
        made_for = self.profile(arch) if arch else None
        drivers: dict[int, Driver] = vars(self).setdefault("_drivers", {})
        driver = drivers.get(index) or drivers.setdefault(index, self.open(index))
        if made_for is not None:
            self.require_runnable(made_for, driver.device)
        return driver


def cannot_run(made_for: Device, present: Device, reason: str) -> TargetError:
    made = f"{made_for.target}:{made_for.arch}"
    return TargetError(f"code for {made} cannot run on {present.name}, which {reason}")
