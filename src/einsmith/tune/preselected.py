"""Short lists of schedules that have won on a family of devices, by skeleton and operand type."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from einsmith.compiler.config import FIELDS, Config, schedule_from
from einsmith.compiler.pipeline import Compiler, Move
from einsmith.devices.device import Device
from einsmith.errors import ProgramError
from einsmith.ir.dtypes import DType
from einsmith.ir.walk import hint
from einsmith.lower.validate import validate

VERSION = 1
LENGTH = 8
_PER_PROGRAM = {
    *("skeleton", "rows", "cols", "depth", "row_box", "col_box", "depth_box"),
    *("repeat", "split", "staged", "instruction", "unroll"),
}
PORTABLE = tuple(name for name in FIELDS if name not in _PER_PROGRAM)
"""The fields of a schedule that do not refer to one program's axes."""

_HOPELESS = 2.0


def shortlist_path(target: str, arch: str) -> Path:
    return Path(__file__).with_name("shortlists") / f"{target}-{arch}.json"


def shortlist_key(skeleton: str, dtype: DType) -> str:
    """Types of one kind and width, as float16 and bfloat16, want the same tiles."""
    return f"{skeleton} {dtype.kind}{dtype.bits}"


def shipped(compiler: Compiler, default: Config) -> Iterator[Config]:
    """The default's mappings with the tiles of the shipped lists, where they suit the sizes."""
    inputs = compiler.program.inputs
    if not inputs:
        return
    dtype = max(inputs, key=lambda tensor: math.prod(map(hint, tensor.shape))).dtype
    lists, groups = _shortlists(compiler.device), compiler.plan(default.fusion).groups
    for rank in range(LENGTH):
        for place, (group, own) in enumerate(zip(groups, default.schedules, strict=True)):
            for fields in lists.get(shortlist_key(own.skeleton, dtype), [])[rank : rank + 1]:
                theirs = schedule_from({"skeleton": own.skeleton, **fields})
                schedule = replace(theirs, **{name: getattr(own, name) for name in _PER_PROGRAM})
                space = compiler.space(group)
                try:
                    schedule = compiler.typed(schedule)
                    validate(group, schedule, compiler.device)
                    is_promising = space.estimate(schedule) <= _HOPELESS * space.estimate(own)
                except ProgramError:
                    continue
                config = compiler.apply(default, Move(default.fusion, place, schedule))
                if config and is_promising and space.accepts(schedule):
                    yield config


@cache
def _shortlists(device: Device) -> dict[str, list[dict[str, Any]]]:
    path = shortlist_path(device.target, device.arch)
    data = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return dict(data["lists"]) if data.get("version") == VERSION else {}
