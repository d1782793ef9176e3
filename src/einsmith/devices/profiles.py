"""Devices described by data files, so that code can be made for one that is absent."""

from __future__ import annotations

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from einsmith.devices.device import Device
from einsmith.devices.fields import device_from, is_positive
from einsmith.errors import TargetError

_Table: TypeAlias = dict[str, Any]

_VERSION = 1
_FOLDER = Path(__file__).parent / "profiles"
_MODELS = Path(__file__).with_name("models.toml")
_RELATIVES = {
    "cuda": {
        r"sm_(5\d|6\d)": "sm_61",
        r"sm_7[0-4]": "sm_70",
        r"sm_7\d": "sm_75",
        r"sm_8[0-5]": "sm_80",
        r"sm_8[6-8]": "sm_86",
        r"sm_9\d": "sm_90",
        r"sm_1[01]\d": "sm_100",
        r"sm_1[2-9]\d": "sm_89",
    },
    "rocm": {
        r"gfx90[0-79c]": "gfx906",
        r"gfx908": "gfx90a",
        r"gfx94\d": "gfx942",
        r"gfx95\d": "gfx950",
        r"gfx10[13]\d": "gfx1031",
        r"gfx1(10|15|20)\d": "gfx1100",
    },
}
"""For an architecture with no profile of its own, one with no feature that it lacks."""
_OWN_WARP = ("cuda", "rocm")
"""Targets where the architecture decides the warp's width, and the instructions that exist."""
_SPEEDS = ("name", "units", "clock", "bandwidth", "cache_bytes")


def architectures(target: str) -> list[str]:
    """The architectures that have a profile, shorter names first."""
    prefix = f"{target}-"
    stems = (path.stem for path in _FOLDER.glob("*.toml"))
    names = [stem.removeprefix(prefix) for stem in stems if stem.startswith(prefix)]
    return sorted(names, key=lambda name: (len(name), name))


def models(target: str) -> list[str]:
    """The GPUs that `target` can name. A portable API, such as OpenCL, reaches them all."""
    if target == "cpu" or not architectures(target):
        return []
    is_own = target in _OWN_WARP
    return [
        name for name, t in _shipped(_MODELS).items() if not is_own or t.get("target") == target
    ]


def load_profile(target: str, name: str) -> Device:
    """`name` is an architecture, a GPU's model, or the path of a .toml or Antares .cfg file."""
    suffix = name.rpartition(".")[2].lower()
    if "." not in name or suffix not in ("toml", "cfg"):
        return _named_device(target, name)
    if suffix == "cfg":
        from einsmith.devices.antares import read_hardware

        table = read_hardware(name, target)
    else:
        from einsmith.devices.files import read_table

        table = {"name": Path(name).stem} | read_table(name, _VERSION)
    if table.setdefault("target", target) != target:
        raise TargetError(f"{name} describes a device of {table['target']}, not of {target}")
    base = table.pop("base", table.get("arch") or _general(target))
    if not isinstance(base, str):
        raise TargetError(f"{name} must name a `base`: {_choices(target)}")
    try:
        inherited = _named(target, base)
    except TargetError as error:
        raise TargetError(f"{name}: {error}") from None
    fixed = ("arch", "warp") if target in _OWN_WARP else ("arch",)
    for key in fixed:
        if table.get(key, inherited[key]) != inherited[key]:
            raise TargetError(f"{name}: on {base}, {key} is {inherited[key]}, not {table[key]}")
    return _device(_derived(inherited, table, name), name)


@cache
def _named_device(target: str, name: str) -> Device:
    return _device(_named(target, name), f"the profile of {target}:{name}")


def _device(table: _Table, origin: str) -> Device:
    return device_from({key: value for key, value in table.items() if key != "clock"}, origin)


def _named(target: str, name: str) -> _Table:
    relatives = _RELATIVES.get(target, {}).items()
    nearest = next((arch for pattern, arch in relatives if re.fullmatch(pattern, name)), name)
    known = architectures(target)
    for arch in (name, nearest):
        if arch in known:
            table = _shipped(_FOLDER / f"{target}-{arch}.toml") | {"target": target, "arch": name}
            return table if arch == name else table | {"name": f"{name}, like {table['name']}"}
    model = re.sub(r"nvidia|geforce|tesla|amd|radeon|instinct|intel|[\s_-]", "", name.lower())
    if model not in models(target):
        raise TargetError(f"there is no {target} architecture named {name!r}; {_choices(target)}")
    return _model(target, model)


def _model(target: str, model: str) -> _Table:
    table = dict(_shipped(_MODELS)[model])
    if maker := table.pop("target", None):
        table = _derived(_named(maker, table.pop("base")), table, model)
    if maker == target:
        return table
    # The API's own limits hold, and it reaches no matrix unit.
    rates = {
        label: rate for label, rate in table["flops"].items() if label in ("float32", "float64")
    }
    speeds = {key: table[key] for key in _SPEEDS if key in table}
    return _named(target, architectures(target)[0]) | speeds | {"flops": rates}


def _general(target: str) -> str | None:
    """A portable API's profile for any GPU."""
    return None if target in ("cpu", *_OWN_WARP) else next(iter(architectures(target)), None)


def _derived(base: _Table, changes: _Table, origin: str) -> _Table:
    """Rates that `changes` leaves out grow with the count of units and with their clock."""
    scale = 1.0
    for key in ("units", "clock"):
        if key in changes and not is_positive(changes[key]):
            raise TargetError(f"{origin}: {key} must be a positive number, not {changes[key]!r}")
        scale *= changes[key] / base[key] if key in changes and key in base else 1
    flops = changes.get("flops", {})
    if isinstance(flops, dict):
        flops = {label: rate * scale for label, rate in base["flops"].items()} | flops
    return base | changes | {"flops": flops}


def _choices(target: str) -> str:
    listed = ", ".join(f"{target}:{name}" for name in architectures(target))
    if names := models(target):
        listed += f"; a model: {', '.join(names)}"
    return f"choose from {listed}; or give the path of a .toml or .cfg file"


@cache
def _shipped(path: Path) -> _Table:
    return tomllib.loads(path.read_text(encoding="utf-8"))
