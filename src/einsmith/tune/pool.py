"""Where a tuning builds and measures: the devices that it may use, and their processes."""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from einsmith import settings
from einsmith.backends.registry import backend_named, device_for, driver_for, split_target
from einsmith.devices.device import Device
from einsmith.errors import ProgramError, TargetError
from einsmith.runtime.codec import as_tuples, decoding
from einsmith.temporary import TemporaryFolder, sweep
from einsmith.tune.device_locks import Turn
from einsmith.tune.workers import Local, Remote, Worker

_MOST_BUILDERS = 32
_MOST_DEVICES = 64
_DEVICE_NAME = re.compile(r"(?P<target>[a-z]\w*(?::[a-z]\w*)?)(?::(?P<index>\d{1,4}))?")


class NoDevice(TargetError):
    """No device that could measure the program is within reach. Later there may be one."""


@dataclass(frozen=True)
class TuningDevice:
    """A device that may measure."""

    target: str
    index: int
    device: Device
    worker: str = ""
    """The name of the cluster's worker that has it."""

    @staticmethod
    def open(target: str, index: int) -> TuningDevice:
        return TuningDevice(target, index, driver_for(target, index).device)

    @property
    def local_name(self) -> str:
        return f"{self.device.target}:{self.index}" if self.device.is_gpu else "cpu"

    @property
    def name(self) -> str:
        return f"{self.worker}/{self.local_name}" if self.worker else self.local_name

    @property
    def model(self) -> str:
        """What a tuning record is kept under."""
        return f"{self.device.name} x{self.device.units}"

    @property
    def turn(self) -> Turn:
        return Turn(self.device.target, self.index)

    def can_run(self, target: str) -> bool:
        kind, arch = split_target(target)
        if ":" in self.target or kind != self.device.target:
            return target == self.target  # an emulator measures only what is meant for it
        if not arch:
            return True
        made_for = device_for(target)
        with suppress(TargetError):
            backend_named(kind).require_runnable(made_for, self.device)
            return True
        return False

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "model": self.model, **asdict(self)}

    @staticmethod
    def from_json(data: Any) -> TuningDevice:
        with decoding("the description of a device"):
            device = Device(**{name: as_tuples(value) for name, value in data["device"].items()})
            return TuningDevice(
                str(data["target"]), int(data["index"]), device, str(data["worker"])
            )


def named_devices(names: Iterable[str]) -> list[TuningDevice]:
    """From names such as `cpu` and `cuda:1`. With none, the processor and each NVIDIA GPU."""
    tuning_devices: dict[str, TuningDevice] = {}
    for name in names:
        found = _DEVICE_NAME.fullmatch(name.strip())
        if found is None or (found["target"] == "cpu" and int(found["index"] or 0)):
            raise TargetError(f"a device is named as in cpu, cuda:0 or opencl:1, not {name!r}")
        tuning_device = TuningDevice.open(found["target"], int(found["index"] or 0))
        tuning_devices[f"{tuning_device.target} {tuning_device.index}"] = tuning_device
    return list(tuning_devices.values()) or [TuningDevice.open("cpu", 0), *_every("cuda")]


def _every(target: str) -> list[TuningDevice]:
    found = []
    with suppress(TargetError):  # the first index with no device ends the list
        for index in range(1 if split_target(target)[0] == "cpu" else _MOST_DEVICES):
            if index and driver_for(target, index) is driver_for(target, 0):
                break  # an emulator answers to every index
            found.append(TuningDevice.open(target, index))
    return found


def own_devices(target: str, index: int, devices: object) -> list[TuningDevice]:
    """The devices of this machine that `tune(devices=)` names."""
    if devices is None:
        return [TuningDevice.open(target, index)]
    if isinstance(devices, str) and devices == "all":
        model = TuningDevice.open(target, index).device
        return [tuning_device for tuning_device in _every(target) if tuning_device.device == model]
    kind, _ = split_target(target)
    entries = (
        devices if isinstance(devices, Iterable) and not isinstance(devices, str) else [devices]
    )
    indices = []
    for entry in map(str, entries):
        number = "0" if entry == kind else entry.removeprefix(f"{kind}:")
        if not number.isdecimal():
            raise ProgramError(
                f"devices must be 'all', or a list such as [0, 1] or ['{kind}:0'], not {devices!r}"
            )
        indices.append(int(number))
    if not indices:
        raise ProgramError("devices is empty")
    if kind == "cpu" and any(indices):
        raise TargetError("this machine's processor is one device: use a cluster for more")
    tuning_devices = [TuningDevice.open(target, each) for each in dict.fromkeys(indices)]
    if len({tuning_device.device for tuning_device in tuning_devices}) > 1:
        raise TargetError(
            f"times are compared, so the devices must be alike: {listed(tuning_devices)}"
        )
    return tuning_devices


def alike(
    target: str, tuning_devices: Sequence[TuningDevice], owner: str, wanted: Device | None = None
) -> list[TuningDevice]:
    """The devices of one model that can run `target`: `wanted`, or else the most numerous."""
    able = [tuning_device for tuning_device in tuning_devices if tuning_device.can_run(target)]
    if not able:
        raise NoDevice(
            f"{owner} has no device for the target {target}; it has {listed(tuning_devices)}"
        )
    models = Counter(tuning_device.device for tuning_device in able)
    model = wanted if wanted in models else models.most_common(1)[0][0]
    return [tuning_device for tuning_device in able if tuning_device.device == model]


def listed(tuning_devices: Sequence[TuningDevice]) -> str:
    return ", ".join(f"{each.name} ({each.model})" for each in tuning_devices) or "none"


def compiled_for(target: str, tuning_device: TuningDevice) -> Device:
    """A target that names an architecture means its profile, whichever device measures."""
    return device_for(target) if split_target(target)[1] else tuning_device.device


def builder_count(beside_gpus: int) -> int:
    """Beside GPUs, cores are left to measure."""
    cores = settings.usable_cores()
    return min(max(cores - beside_gpus, cores // 2, 1), _MOST_BUILDERS)


def building_turn(device: Device) -> Turn | None:
    return None if device.is_gpu else Turn("cpu", is_shared=True)


class WorkerPool(Protocol):
    """Each call makes new workers, on the machines that are there at the time."""

    target: str
    device: Device
    """What the candidates are made for."""
    is_local: bool

    def builders(self, make: Callable[[Path], Any], most: float) -> Sequence[Worker]:
        """`make` is given a folder for candidates' binaries, which is deleted afterwards."""

    def measurers(self, make: Callable[[int], Any]) -> Sequence[Worker]:
        """One for each device. `make` is given the device's index on its machine."""

    def close(self) -> None: ...


class LocalPool:
    """Processes on this machine, which need no set-up."""

    is_local = True

    def __init__(
        self,
        target: str,
        tuning_devices: Sequence[TuningDevice],
        in_process: bool = False,
        builders: int | None = None,
    ) -> None:
        self.target = target
        self.device = compiled_for(target, tuning_devices[0])
        self._tuning_devices = tuning_devices
        self._in_process = in_process
        gpus = len(tuning_devices) * self.device.is_gpu
        # Triton compiles in Python, where threads gain nothing.
        self._width = 1 if gpus and in_process else builders or builder_count(gpus)
        sweep(tempfile.gettempdir())
        self._folder = TemporaryFolder()

    def builders(self, make: Callable[[Path], Any], most: float) -> Sequence[Worker]:
        factory, turn = partial(make, self._folder.path), building_turn(self.device)
        return [self._worker(factory, "build", turn) for _ in range(int(min(self._width, most)))]

    def measurers(self, make: Callable[[int], Any]) -> Sequence[Worker]:
        # A process keeps a context on each GPU that it has used, so it stays with one.
        return [
            self._worker(partial(make, tuning_device.index), tuning_device.name, tuning_device.turn)
            for tuning_device in self._tuning_devices
        ]

    def close(self) -> None:
        self._folder.close()

    def _worker(self, factory: Callable[[], Any], role: str, turn: Turn | None) -> Worker:
        return (Local if self._in_process else Remote)(factory, role, turn)
