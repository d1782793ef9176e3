"""Loading a shared library that is given as bytes."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_LOADING_SECONDS = 60
"""Another process may be about to load a file that is younger than this."""


def open_library(code: bytes, name: str) -> ctypes.CDLL:
    """The loader knows a library by its path, so no path may serve twice."""
    if sys.platform == "win32":
        return _open_lasting(code, name)
    try:
        with tempfile.NamedTemporaryFile(prefix=f"einsmith-{name}-", suffix=".so") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError:
        if not hasattr(os, "memfd_create"):
            raise
    # The temporary folder is read-only or forbids running code. The descriptor stays open.
    descriptor = os.memfd_create("einsmith")
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _open_lasting(code: bytes, name: str) -> ctypes.CDLL:
    """Windows loads no file that is open for writing, and deletes none that is loaded."""
    folder = Path(tempfile.gettempdir(), "einsmith-loaded")
    folder.mkdir(exist_ok=True)
    _sweep_once(folder)
    descriptor, path = tempfile.mkstemp(".dll", name[:16], folder)
    with open(descriptor, "wb") as file:
        file.write(code)
    return ctypes.CDLL(path)


@cache
def _sweep_once(folder: Path) -> None:
    """Deletes the files of processes that have ended."""
    for stale in folder.iterdir():
        with suppress(OSError):
            if time.time() - stale.stat().st_mtime > _LOADING_SECONDS:
                stale.unlink()
