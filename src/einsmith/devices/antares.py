"""Antares's hardware files: lines of `Key: integer`."""

from __future__ import annotations

import difflib
import re
from pathlib import Path
from typing import Any

from einsmith.devices.files import read_plain
from einsmith.devices.rates import sustained_bandwidth
from einsmith.errors import TargetError

_REQUIRED = ("MaxThreadsPerBlock", "MaxSharedMemoryPerBlock", "WarpSize", "MultiProcessorCount")
_CAPABILITY = ("ComputeCapabilityMajor", "ComputeCapabilityMinor")
_OPTIONAL = (
    *(f"MaxBlockDim{axis}" for axis in "XYZ"),
    *("ClockRate", "MaxRegistersPerBlock", "GlobalMemoryBusWidth", "MemoryClockRate"),
)
_KEYS = {key.lower(): key for key in (*_REQUIRED, *_CAPABILITY, *_OPTIONAL)}
_INTEGER = re.compile(r"\+?(\d{1,15}|[1-9]\d{0,2}(?:[ ,_']\d{3}){1,4})(?:\.0{1,2})?", re.ASCII)

# AMD's gfx908 is written 9 and 8. HIP itself gives only the first two digits of the name.
_HIP_VERSIONS = {
    (9, 4): "gfx942",
    (9, 5): "gfx950",
    (9, 10): "gfx90a",
    (10, 1): "gfx1010",
    (10, 3): "gfx1030",
    (11, 5): "gfx1150",
}
_MOST_GFX900_UNITS = 64


def read_hardware(path: str, target: str) -> dict[str, Any]:
    """The file as the table of a profile."""
    given = _entries(path)
    needed = _REQUIRED + _CAPABILITY * (target in ("cuda", "rocm"))
    if missing := [key for key in needed if key not in given]:
        raise TargetError(f"{path} lacks {', '.join(missing)}; each line is like `WarpSize: 32`")
    if target == "cpu" or not given["MaxSharedMemoryPerBlock"]:
        raise TargetError(
            f"{path} is not of use here: a .cfg file describes a GPU with shared memory, and a"
            " CPU is detected, or named as in cpu:avx2"
        )
    threads = given["MaxThreadsPerBlock"]
    table: dict[str, Any] = {
        "name": Path(path).stem,
        "units": given["MultiProcessorCount"],
        "local_bytes": given["MaxSharedMemoryPerBlock"],
        "warp": given["WarpSize"],
        "max_threads": min(threads, given.get("MaxBlockDimX", threads)),
    }
    if target in ("cuda", "rocm"):
        table["base"] = _architecture(path, target, given)
    if kilohertz := given.get("ClockRate"):
        table["clock"] = 1000 * kilohertz
    if target == "cuda" and (registers := given.get("MaxRegistersPerBlock")):
        table["registers"] = registers
    if rate := given.get("MemoryClockRate", 0) * given.get("GlobalMemoryBusWidth", 0):
        table["bandwidth"] = sustained_bandwidth(rate)
    return table


def _architecture(path: str, target: str, given: dict[str, int]) -> str:
    major, minor = (given[key] for key in _CAPABILITY)
    if target == "cuda" and major >= 5 and minor < 10 and given["WarpSize"] == 32:
        return f"sm_{major}{minor}"
    if target == "rocm" and major >= 9 and minor < 100:
        if (major, minor) == (9, 0) and given["MultiProcessorCount"] > _MOST_GFX900_UNITS:
            return "gfx90a"
        return _HIP_VERSIONS.get((major, minor), f"gfx{major}{minor:02}")
    raise TargetError(
        f"{path} has compute capability {major}.{minor} and a warp of {given['WarpSize']}, so it"
        f" describes no GPU that the target {target} serves"
    )


def _entries(path: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for number, line in enumerate(read_plain(path).split("\n"), 1):
        words = re.split(r"\s*[:=]\s*|\s+", re.sub("(#|//|;).*", "", line).strip(), maxsplit=1)
        name, value = (word.strip("\"', \t") for word in [*words, ""][:2])
        key = _KEYS.get(name.lower())
        if key is None:  # later versions of Antares add keys
            close = difflib.get_close_matches(name.lower(), _KEYS, n=1, cutoff=0.88)
            if close and not name.lower().startswith("maxgrid"):
                raise TargetError(f"{path}, line {number}: is {name} meant as {_KEYS[close[0]]}?")
            continue
        if not (digits := _INTEGER.fullmatch(value)):
            raise TargetError(f"{path}, line {number}: {key} must be an integer, not {value!r}")
        integer = int(re.sub(r"\D", "", digits[1]))
        if found.setdefault(key, integer) != integer:
            raise TargetError(f"{path}, line {number}: {key} was {found[key]} on an earlier line")
    return found
