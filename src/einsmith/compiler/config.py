"""A config: every choice that a compilation makes, as one line of text that can be pasted."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from einsmith.codegen.cpu.schedule import CpuSchedule
from einsmith.codegen.emitter import GENERATED
from einsmith.codegen.hopper.decode.schedule import DecodeSchedule
from einsmith.codegen.hopper.schedule import HopperSchedule
from einsmith.codegen.hopper.skinny.schedule import SkinnySchedule
from einsmith.codegen.simt.cluster.schedule import ClusterSchedule
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.errors import ProgramError
from einsmith.lower.schedule import Schedule
from einsmith.plan.planner import FUSION_LEVELS

_VERSION = 1
_FORM = 'the config must be an object with a list of "kernels"'
_SCHEDULE_TYPES = (
    TritonSchedule,
    SimtSchedule,
    CpuSchedule,
    HopperSchedule,
    SkinnySchedule,
    ClusterSchedule,
    DecodeSchedule,
)
FIELDS = {field.name: field for each in _SCHEDULE_TYPES for field in dataclasses.fields(each)}
"""All that a config may hold. Emitters that share an option's name share its type and default."""
_COMMON = [field.name for field in dataclasses.fields(Schedule)]
_BEFORE_EMITTER = ("warps", "stages", "tma", "overlap", "micro", "threaded")
_ORDER = [*dict.fromkeys([*(n for n in _COMMON if n != "emitter"), *_BEFORE_EMITTER, *FIELDS])]
"""The order of the text, which records compare."""
IGNORABLE = {*_BEFORE_EMITTER, "alternate", "delay"}
"""The options that version 1 lets a config give to an emitter that lacks them."""


@dataclass(frozen=True)
class ParsedSchedule(Schedule):
    """A schedule read from text. Which emitter its options are for depends on the device."""

    options: tuple[tuple[str, Any], ...] = ()

    def chosen(self) -> dict[str, Any]:
        common = super().chosen()
        common.pop("options", None)
        return common | dict(self.options)


@dataclass(frozen=True, eq=False)
class Config:
    """Two configs are equal where their text is."""

    provider: ClassVar[str] = GENERATED

    fusion: str
    schedules: tuple[Schedule, ...]

    @cached_property
    def _text(self) -> str:
        kernels = [schedule_fields(schedule) for schedule in self.schedules]
        return json.dumps({"version": _VERSION, "fusion": self.fusion, "kernels": kernels})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def to_text(self) -> str:
        return self._text

    @staticmethod
    def from_text(text: str) -> Config:
        return Config.from_fields(config_fields(text))

    @staticmethod
    def from_fields(data: dict[str, Any]) -> Config:
        if not isinstance(data.get("kernels"), list):
            raise ProgramError(_FORM)
        if data.get("version") != _VERSION:
            raise ProgramError(
                f"the config has version {data.get('version')!r}; this Einsmith reads {_VERSION}"
            )
        if data.get("fusion") not in FUSION_LEVELS:
            raise ProgramError(f"the config's fusion must be one of {', '.join(FUSION_LEVELS)}")
        return Config(data["fusion"], tuple(map(schedule_from, data["kernels"])))


def config_fields(text: str) -> dict[str, Any]:
    """The JSON object of any provider's config."""
    try:
        data = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise ProgramError(f"the config is not JSON, as `report.config` is: {error}") from None
    if not isinstance(data, dict):
        raise ProgramError(_FORM)
    return data


def schedule_fields(schedule: Schedule) -> dict[str, Any]:
    """The fields that differ from their defaults, in the text's order."""
    return dict(sorted(schedule.chosen().items(), key=lambda item: _ORDER.index(item[0])))


def schedule_from(fields: object) -> Schedule:
    if not isinstance(fields, dict) or "skeleton" not in fields:
        raise ProgramError('each kernel of a config must be an object with a "skeleton"')
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in FIELDS:
            raise ProgramError(f"the config has an unknown field {name!r}")
        wanted = str(FIELDS[name].type)
        if wanted.startswith("tuple"):
            fits = isinstance(value, list) and all(f"[{type(v).__name__}," in wanted for v in value)
        else:
            fits = type(value).__name__ == wanted
        if not fits:
            raise ProgramError(f"the config's {name!r} must be {wanted}, not {value!r}")
        values[name] = tuple(value) if isinstance(value, list) else value
    options = tuple(
        (name, values[name])
        for name in _ORDER
        if name in values and name not in _COMMON and values[name] != FIELDS[name].default
    )
    return ParsedSchedule(**{n: v for n, v in values.items() if n in _COMMON}, options=options)
