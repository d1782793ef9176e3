"""Builds exports for other operating systems with zig, and checks their values under emulators.

    python -m scripts.check_systems [windows] [android] [arm]

It needs `ziglang`, make, wine and qemu-aarch64. zig's first build for a system takes minutes.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.export.caller import OtherSystem
from tests.export.samples import SAMPLES

_ZIG = f"ZIG={sys.executable} -m ziglang"
SYSTEMS: dict[str, dict[str, Any]] = {
    "windows": {
        "target": "cpu:avx2",
        "settings": (_ZIG, "SYSTEM=windows"),
        "emulator": ("wine",),
        "library": "{}.lib",  # which only imports the DLL's functions
    },
    "android": {
        "target": "cpu:aarch64",
        "settings": (_ZIG, "SYSTEM=android"),
        "emulator": ("qemu-aarch64",),
    },
    "arm": {
        "target": "cpu:aarch64",
        "settings": (_ZIG, "CROSS_GCC="),
        "emulator": ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
    },
}


def main(names: list[str]) -> None:
    for name in names or SYSTEMS:
        with tempfile.TemporaryDirectory() as folder:
            bench = OtherSystem(folder=Path(folder), **SYSTEMS[name])
            for sample in SAMPLES:
                sample(bench)
            made = {path.name for path in Path(folder).glob("a folder */*op.*")}
            print(f"{name}: {len(SAMPLES)} programs are right ({', '.join(sorted(made))})")


if __name__ == "__main__":
    main(sys.argv[1:])
