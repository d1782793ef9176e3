"""Where ROCm's libraries and compilers are installed, on Linux and on Windows."""

from __future__ import annotations

import os
import re
import sys
from glob import escape, glob
from pathlib import Path

from einsmith import settings
from einsmith.backends.tools import package_folder

_USUAL = ("/opt/rocm", "/usr/lib/*-linux-gnu", "/usr/lib64")


def roots() -> list[str]:
    """Patterns for ROCm's folders. PyTorch's come first: streams belong to one runtime's copy."""
    packages = (package_folder(name) for name in ("torch", "_rocm_sdk_core"))
    own = (*filter(None, packages), *settings.rocm_folders(), sys.prefix)
    return [*(escape(str(folder)) for folder in own), *_USUAL]


def find_libraries(stem: str) -> list[str]:
    """The files of a library, such as `amdhip64`: the likeliest folder first, then the newest."""
    name = f"{stem}*.dll" if sys.platform == "win32" else f"lib{stem}.so*"
    found = []
    for root in roots():
        patterns = (os.path.join(root, part, name) for part in ("lib", "bin", ""))
        paths = (path for pattern in patterns for path in glob(pattern))
        files = {os.path.realpath(path) for path in paths if "builtins" not in Path(path).name}
        found += sorted(files, key=version_of, reverse=True)
    return found


def rocm_clangs() -> list[str]:
    """The compilers that come with ROCm, each in `llvm/bin` under its installation."""
    return [path for root in roots() for path in glob(os.path.join(root, "llvm", "bin", "clang"))]


def version_of(path: str) -> tuple[int, ...]:
    """From a name like libhiprtc.so.6.3 or hiprtc0603.dll. Empty where it has none."""
    name = Path(path).name.replace("amdhip64", "")
    digits = r"\d\d|\d" if name.endswith(".dll") else r"\d+"
    return tuple(map(int, re.findall(digits, name)))


def runtime_names() -> list[str]:
    """What to try to load as HIP's runtime. A bare name is left to the system's own search."""
    if sys.platform == "win32":
        # The display driver installs these beside the system's own.
        bare = ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"]
    else:
        bare = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"]
    return [*find_libraries("amdhip64"), *bare]
