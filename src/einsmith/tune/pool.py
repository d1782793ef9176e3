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
from einsmith.tune.turns import Turn
from einsmith.tune.workers import Local, Remote, Worker

_MOST_BUILDERS = 32
_MOST_DEVICES = 64
_DEVICE_NAME = re.compile(r"(?P<target>[a-z]\w*(?::[a-z]\w*)?)(?::(?P<index>\d{1,4}))?")


class NoDevice(TargetError):
    """No device that could measure the program is within reach. Later there may be one."""


@dataclass(frozen=True)
class Station:
    """A device that may measure."""

    target: str
    index: int
    device: Device
    worker: str = ""
    """The name of the cluster's worker that has it."""

    @staticmethod
    def open(target: str, index: int) -> Station:
        return Station(target, index, driver_for(target, index).device)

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
    def from_json(data: Any) -> Station:
        with decoding("the description of a device"):
            device = Device(**{name: as_tuples(value) for name, value in data["device"].items()})
            return Station(str(data["target"]), int(data["index"]), device, str(data["worker"]))


def named_stations(names: Iterable[str]) -> list[Station]:
    """From names such as `cpu` and `cuda:1`. With none, the processor and each NVIDIA GPU."""
    stations: dict[str, Station] = {}
    for name in names:
        found = _DEVICE_NAME.fullmatch(name.strip())
        if found is None or (found["target"] == "cpu" and int(found["index"] or 0)):
            raise TargetError(f"a device is named as in cpu, cuda:0 or opencl:1, not {name!r}")
        station = Station.open(found["target"], int(found["index"] or 0))
        stations[f"{station.target} {station.index}"] = station
    return list(stations.values()) or [Station.open("cpu", 0), *_every("cuda")]


def _every(target: str) -> list[Station]:
    found = []
    with suppress(TargetError):  # the first index with no device ends the list
        for index in range(1 if split_target(target)[0] == "cpu" else _MOST_DEVICES):
            if index and driver_for(target, index) is driver_for(target, 0):
                break  # an emulator answers to every index
            found.append(Station.open(target, index))
    return found


def own_stations(target: str, index: int, devices: object) -> list[Station]:
    """The devices of this machine that `tune(devices=)` names."""
    if devices is None:
        return [Station.open(target, index)]
    if isinstance(devices, str) and devices == "all":
        model = Station.open(target, index).device
        return [station for station in _every(target) if station.device == model]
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
    stations = [Station.open(target, each) for each in dict.fromkeys(indices)]
    if len({station.device for station in stations}) > 1:
        raise TargetError(f"times are compared, so the devices must be alike: {listed(stations)}")
    return stations


def alike(
    target: str, stations: Sequence[Station], owner: str, wanted: Device | None = None
) -> list[Station]:
    """The stations of one model that can run `target`: `wanted`, or else the most numerous."""
    able = [station for station in stations if station.can_run(target)]
    if not able:
        raise NoDevice(f"{owner} has no device for the target {target}; it has {listed(stations)}")
    models = Counter(station.device for station in able)
    model = wanted if wanted in models else models.most_common(1)[0][0]
    return [station for station in able if station.device == model]


def listed(stations: Sequence[Station]) -> str:
    return ", ".join(f"{each.name} ({each.model})" for each in stations) or "none"


def compiled_for(target: str, station: Station) -> Device:
    """A target that names an architecture means its profile, whichever device measures."""
    return device_for(target) if split_target(target)[1] else station.device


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
        stations: Sequence[Station],
        in_process: bool = False,
        builders: int | None = None,
    ) -> None:
        self.target = target
        self.device = compiled_for(target, stations[0])
        self._stations = stations
        self._in_process = in_process
        gpus = len(stations) * self.device.is_gpu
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
            self._worker(partial(make, station.index), station.name, station.turn)
            for station in self._stations
        ]

    def close(self) -> None:
        self._folder.close()

    def _worker(self, factory: Callable[[], Any], role: str, turn: Turn | None) -> Worker:
        return (Local if self._in_process else Remote)(factory, role, turn)
