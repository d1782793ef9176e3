"""Loading a shared library that is given as bytes, and unloading it."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeAlias

from einsmith.temporary import TemporaryFolder

_LOADING_SECONDS = 60
"""Another process may be about to load a file that is younger than this."""

Opened: TypeAlias = tuple[ctypes.CDLL, Callable[[], None]]
"""A library, and a function that unloads it."""

if sys.platform == "win32":

    def open_library(code: bytes, name: str) -> Opened:
        """Windows loads no file that is open for writing, and deletes none that is loaded."""
        folder = Path(tempfile.gettempdir(), "einsmith-loaded")
        folder.mkdir(exist_ok=True)
        _sweep_once(folder)
        descriptor, path = tempfile.mkstemp(".dll", name[:16], folder)
        with open(descriptor, "wb") as file:
            file.write(code)
        library = ctypes.CDLL(path)

        def close() -> None:
            ctypes.windll.kernel32.FreeLibrary(ctypes.c_void_p(library._handle))
            with suppress(OSError):
                os.unlink(path)

        return library, close

    @lru_cache(maxsize=8)
    def _sweep_once(folder: Path) -> None:
        """Deletes the files of processes that have ended."""
        for stale in folder.iterdir():
            with suppress(OSError):
                if time.time() - stale.stat().st_mtime > _LOADING_SECONDS:
                    stale.unlink()

else:
    _dlclose = ctypes.CDLL(None).dlclose

    def open_library(code: bytes, name: str) -> Opened:
        """The loader knows a library by its path, so no path may serve two that are loaded."""
        try:
            with TemporaryFolder() as folder:
                (file := folder / f"einsmith-{name}.so").write_bytes(code)
                library = ctypes.CDLL(str(file))
            return library, partial(_close, library)
        except OSError:
            if not hasattr(os, "memfd_create"):
                raise
        return _open_in_memory(code)  # the temporary folder is read-only, or forbids running code

    def _close(library: ctypes.CDLL) -> None:
        _dlclose(ctypes.c_void_p(library._handle))

    def _open_in_memory(code: bytes) -> Opened:
        descriptor = os.memfd_create("einsmith")
        try:
            with open(descriptor, "wb", closefd=False) as memory:
                memory.write(code)
            library = ctypes.CDLL(path := f"/proc/self/fd/{descriptor}")
        except OSError:
            os.close(descriptor)
            raise

        def close() -> None:
            _close(library)
            try:  # some loaders, such as musl's, keep every library, and so its path
                _close(ctypes.CDLL(path, os.RTLD_NOLOAD))
            except OSError:
                os.close(descriptor)

        return library, close
