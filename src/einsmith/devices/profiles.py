"""Devices described by data files, so that code can be made for one that is absent."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path

from einsmith.devices.device import Device
from einsmith.errors import TargetError

_FOLDER = Path(__file__).parent / "profiles"


def architectures(target: str) -> list[str]:
    """The architectures that have a profile, shorter names first."""
    prefix = f"{target}-"
    stems = (path.stem for path in _FOLDER.glob("*.toml"))
    names = [stem.removeprefix(prefix) for stem in stems if stem.startswith(prefix)]
    return sorted(names, key=lambda name: (len(name), name))


@cache
def load_profile(target: str, arch: str) -> Device:
    known = architectures(target)
    if arch not in known:
        choices = ", ".join(f"{target}:{name}" for name in known)
        raise TargetError(
            f"there is no {target} architecture named {arch!r}; choose from {choices}"
        )
    table = tomllib.loads((_FOLDER / f"{target}-{arch}.toml").read_text(encoding="utf-8"))
    table.update(
        target=target,
        arch=arch,
        features=tuple(table["features"]),
        types=tuple(table["types"]),
        bandwidth=float(table["bandwidth"]),
        flops=tuple((label, float(rate)) for label, rate in table["flops"].items()),
    )
    return Device(**table)
