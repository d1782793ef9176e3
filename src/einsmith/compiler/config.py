"""A config: every choice that a compilation makes, as one line of text that can be pasted."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from einsmith.errors import ProgramError
from einsmith.lower.schedule import Schedule
from einsmith.plan.planner import FUSION_LEVELS

_VERSION = 1
_FIELDS = {field.name: field for field in dataclasses.fields(Schedule)}


@dataclass(frozen=True)
class Config:
    fusion: str
    schedules: tuple[Schedule, ...]

    def to_text(self) -> str:
        kernels = [schedule_fields(schedule) for schedule in self.schedules]
        return json.dumps({"version": _VERSION, "fusion": self.fusion, "kernels": kernels})

    @staticmethod
    def from_text(text: str) -> Config:
        try:
            data = json.loads(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise ProgramError(f"the config is not JSON, as `report.config` is: {error}") from None
        if not isinstance(data, dict) or not isinstance(data.get("kernels"), list):
            raise ProgramError('the config must be an object with a list of "kernels"')
        if data.get("version") != _VERSION:
            raise ProgramError(
                f"the config has version {data.get('version')!r}; this Einsmith reads {_VERSION}"
            )
        if data.get("fusion") not in FUSION_LEVELS:
            raise ProgramError(f"the config's fusion must be one of {', '.join(FUSION_LEVELS)}")
        return Config(data["fusion"], tuple(map(schedule_from, data["kernels"])))


def schedule_fields(schedule: Schedule) -> dict[str, Any]:
    """The fields that differ from their defaults, which therefore never change."""
    values = ((name, getattr(schedule, name)) for name in _FIELDS)
    return {name: value for name, value in values if value != _FIELDS[name].default}


def schedule_from(fields: object) -> Schedule:
    if not isinstance(fields, dict) or "skeleton" not in fields:
        raise ProgramError('each kernel of a config must be an object with a "skeleton"')
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in _FIELDS:
            raise ProgramError(f"the config has an unknown field {name!r}")
        wanted = str(_FIELDS[name].type)
        if wanted.startswith("tuple"):
            fits = isinstance(value, list) and all(f"[{type(v).__name__}," in wanted for v in value)
        else:
            fits = type(value).__name__ == wanted
        if not fits:
            raise ProgramError(f"the config's {name!r} must be {wanted}, not {value!r}")
        values[name] = tuple(value) if isinstance(value, list) else value
    return Schedule(**values)
