"""Antares's environment variables, checked."""

from __future__ import annotations

import json
import os
import warnings
from contextlib import AbstractContextManager
from dataclasses import replace

from einsmith import settings
from einsmith.compat.backends import AntaresBackend, backend_for
from einsmith.errors import Error
from einsmith.providers.selection import read_config

MEANINGS = {
    "COMPUTE_V1": "The program: - einstein_v2(exprss, input_dict). Without it, a ReLU",
    "BACKEND": "One of `antares backends`. Without it, the GPU that is present, or else c-mcpu",
    "STEP": "Tune first, with this many candidates",
    "CONFIG": "Use this config, as an earlier tuning printed it, and do not tune",
    "COMMIT": "1 keeps the config and its trailer for later runs; force replaces what was kept",
    "CHECK": "1 compares the results with the float64 reference",
    "PROGRESS": "1 shows a bar while tuning, and no source",
    "VERBOSE": "0 prints no source",
    "CODE_ONLY": "1 makes the source, and does not run it",
    "DEVICE_ID": "The device's index",
    "AMDGFX": "The architecture for c-rocm, as in gfx90a",
    "HARDWARE_CONFIG": "The GPU to make source for: a .cfg or .toml file, or a model's name",
    "ANTARES_DRIVER_PATH": "The store's folder",
    "CPU_THREADS": "The threads of a c-mcpu kernel",
    "VALUE_PATH": "A folder in which NAME.npy replaces the input NAME",
    "HTTP_PORT": "The port of rest-server, by default 8880",
}
_NO, _YES = ("0", "false", "no", "off"), ("1", "true", "yes", "on")


def text(name: str) -> str:
    assert name in MEANINGS, name
    return settings.antares_variable(name)


def number(name: str, default: int, least: int = 0, most: int = 10**9) -> int:
    given = text(name) or str(default)
    digits = given.removeprefix("-")
    if not (digits.isdecimal() and len(digits) < 12 and least <= int(given) <= most):
        raise Error(f"{name} must be a whole number from {least} to {most}, not {given[:40]!r}")
    return int(given)


def flag(name: str, default: bool = False) -> bool:
    given = text(name).lower()
    if given and given not in _NO + _YES and not given.isdecimal():
        raise Error(f"{name} must be 0 or 1, not {given[:40]!r}")
    return given not in _NO if given else default


def backend(name: str = "") -> AntaresBackend:
    chosen = backend_for(name or text("BACKEND"))
    chosen = replace(chosen, index=max(number("DEVICE_ID", 0, least=-1), 0))
    if chosen.kind == "cpu":
        return replace(chosen, index=0, threads=chosen.threads or number("CPU_THREADS", 0) or None)
    hardware, architecture = text("HARDWARE_CONFIG"), text("AMDGFX")
    if chosen.kind == "rocm" and architecture:
        return chosen.on("gfx" + architecture.removeprefix("gfx"))
    if os.path.isfile(f"{hardware}.cfg"):
        hardware += ".cfg"
    return chosen.on(hardware) if hardware else chosen


def applied(threads: int | None = None) -> AbstractContextManager[None]:
    """Makes the variables that stand for settings of ours hold, for tuning workers too."""
    return settings.overridden(cache=text("ANTARES_DRIVER_PATH"), threads=threads)


def our_config(given: str | None, origin: str) -> str | None:
    """None for no config, and for one of Antares's own, which describes no kernel of ours."""
    if not given or given == "null":
        return None
    try:
        fields = json.loads(given)
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict | list) and "version" not in fields and "kernels" not in fields:
        warnings.warn(f"{origin} is a schedule of Antares's own, and is not used", stacklevel=1)
        return None
    read_config(given)
    return given
