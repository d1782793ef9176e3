"""The Triton that is installed, found without importing it: a stored binary does not need it."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from einsmith.backends.tools import package_folder
from einsmith.errors import TargetError

TESTED_SERIES = ((3, 6), (3, 7), (3, 8), (3, 9))
"""An older one is refused. A newer one is used, and `einsmith doctor` says that it is untested."""
_OLDEST_TORCH = "2.11"


@dataclass(frozen=True)
class TritonPackage:
    folder: Path
    version: str

    @property
    def series(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


@cache
def installed_triton() -> TritonPackage:
    """Whichever distribution brought it: `triton`, or ROCm's `triton-rocm`."""
    folder = package_folder("triton")
    if folder is None:
        raise TargetError(f"Triton is missing; {_fix()}")
    text = (folder / "__init__.py").read_text(encoding="utf-8")
    found = re.search(r"""^__version__ = ["']([^"']+)""", text, re.MULTILINE)
    package = TritonPackage(folder, found[1] if found else "an unknown version")
    if package.series < TESTED_SERIES[0]:
        oldest = "{}.{}".format(*TESTED_SERIES[0])
        raise TargetError(f"Triton must be {oldest} or later, not {package.version}; {_fix()}")
    return package


@cache
def _fix() -> str:
    """How to get a Triton, without replacing the one that PyTorch was built for."""
    from importlib import metadata

    if sys.platform != "linux":
        return "it is made only for Linux"
    requirements: list[str] = []
    with suppress(metadata.PackageNotFoundError):
        requirements = metadata.requires("torch") or []
    pattern = re.compile(r"([\w-]*triton[\w-]*) ?\(?([=~]=)((\d+)\.(\d+)[\w.+]*)")
    pin = next(filter(None, map(pattern.match, requirements)), None)
    if pin is None:
        return "install it with: pip install 'triton>={}.{}'".format(*TESTED_SERIES[0])
    requirement = "".join(pin.group(1, 2, 3))
    if (int(pin[4]), int(pin[5])) < TESTED_SERIES[0]:
        return f"your PyTorch needs {requirement}, so upgrade it to {_OLDEST_TORCH} or later"
    if pin[1] != "triton" or "+" in pin[3]:
        return f"install {requirement} from the index that your PyTorch came from"
    return f"install PyTorch's own with: pip install '{requirement}'"
