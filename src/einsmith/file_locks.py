"""Locks on files, which the system lets go of however their holder ends."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def locked(path: Path, is_shared: bool = False, waits: bool = True) -> Iterator[IO[bytes]]:
    """Makes the file if need be, and gives it. Raises OSError where the lock cannot be had."""
    with path.open("a+b") as file:
        if sys.platform == "win32":
            import msvcrt

            # The first byte's lock, which ends when the file is closed.
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            flags, place = (0 if is_shared else 2) | (0 if waits else 1), (ctypes.c_uint64 * 4)()
            if not ctypes.windll.kernel32.LockFileEx(handle, flags, 0, 1, 0, place):
                raise ctypes.WinError()
            yield file
        else:
            import fcntl

            kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
            fcntl.flock(file, kind | (0 if waits else fcntl.LOCK_NB))
            holder = os.getpid()
            try:
                yield file
            finally:
                # A forked child has the file open too, and shares this lock.
                if os.getpid() == holder:
                    fcntl.flock(file, fcntl.LOCK_UN)
