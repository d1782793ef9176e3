"""From a profile's table to a device, with every field checked."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.dtypes import DTYPES

_FIELDS = {field.name: field for field in dataclasses.fields(Device)}
_RATES = (*DTYPES, "tf32", "float8")
_WORD = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
"""Features and architectures reach compilers' command lines and generated comments."""
_LINE = re.compile(r".+")
_LEAST_THREADS, _LEAST_LOCAL_BYTES, _LEAST_REGISTERS = 32, 1024, 8192


def device_from(table: Mapping[str, Any], origin: str) -> Device:
    """`origin` names the table in errors."""
    values = {}
    for name, value in table.items():
        if name not in _FIELDS:
            close = difflib.get_close_matches(name, [*_FIELDS, "base", "clock"], n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"use {', '.join(_FIELDS)}"
            raise TargetError(f"{origin} has an unknown field {name!r}; {advice}")
        try:
            values[name] = _converted(name, value)
        except ValueError as error:
            raise TargetError(f"{origin}: {name} must be {error}, not {value!r}") from None
    missing = [n for n, f in _FIELDS.items() if f.default is dataclasses.MISSING and n not in table]
    if missing:
        raise TargetError(f"{origin} lacks {', '.join(missing)}; give them, or name a `base`")
    device = Device(**values)
    if problem := _problem(device):
        raise TargetError(f"{origin}: {problem}")
    return device


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e30


def _converted(name: str, value: Any) -> Any:
    """`value` as the field holds it. A ValueError says what it should have been."""
    field = _FIELDS[name]
    if name == "flops":
        if not isinstance(value, dict) or not all(
            label in _RATES and is_positive(rate) for label, rate in value.items()
        ):
            raise ValueError("a table of positive rates by type, as in {float32 = 1e13}")
        return tuple((label, float(rate)) for label, rate in value.items())
    match field.type:
        case "str":
            pattern, wanted = (_LINE, "one line of text") if name == "name" else (_WORD, "one word")
            if not isinstance(value, str) or not pattern.fullmatch(value):
                raise ValueError(wanted)
        case "float":
            if not is_positive(value):
                raise ValueError("a positive number")
            return float(value)
        case "int":
            is_unset = value == 0 == field.default
            if not is_unset and not (is_positive(value) and value == int(value) < 2**62):
                raise ValueError("a positive integer")
            return int(value)
        case "tuple[str, ...]":
            if not isinstance(value, list) or not all(
                isinstance(each, str) and _WORD.fullmatch(each) for each in value
            ):
                raise ValueError("a list of words")
            if name in ("types", "refused") and not set(value) <= set(DTYPES):
                raise ValueError("a list of element types")
            return tuple(value)
    return value


def _problem(device: Device) -> str | None:
    if "float32" not in dict(device.flops):
        return "flops must give a rate for float32"
    for name in ("warp", "vector_bytes"):
        if (value := getattr(device, name)).bit_count() != 1:
            return f"{name} must be a power of two, not {value}"
    least = {"local_bytes": _LEAST_LOCAL_BYTES, "cache_bytes": _LEAST_LOCAL_BYTES, "registers": 16}
    if device.is_gpu:
        least |= {"max_threads": max(device.warp, _LEAST_THREADS), "registers": _LEAST_REGISTERS}
    elif device.vector_bytes not in (16, 32, 64):
        return f"vector_bytes must be 16, 32 or 64, not {device.vector_bytes}"
    for name, floor in least.items():
        if (value := getattr(device, name)) < floor:
            return f"{name} must be {floor} or more, not {value}"
    return None
