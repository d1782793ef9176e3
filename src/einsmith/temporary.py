"""Temporary folders that go even when their process is killed.

A folder's owner holds the lock of a file in it. Any process may delete a folder whose lock is free.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import weakref
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

from einsmith.file_locks import locked

_PREFIX = "einsmith-tmp-"
_NAME = re.compile(_PREFIX + "[0-9a-f]{16}")
_LOCK = ".lock"


class TemporaryFolder:
    """Deleted by `close`, or else with this object or the process. A forked child leaves it be."""

    def __init__(self) -> None:
        root = tempfile.gettempdir()
        _sweep_once(root)
        lock = ExitStack()
        while not _claim(path := Path(root, _PREFIX + os.urandom(8).hex()), lock):
            lock.close()
        self.path = path
        self.close = weakref.finalize(self, _delete, path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.close()


def sweep(root: str) -> None:
    """Deletes the folders in `root` whose processes have ended."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(root)):
            with suppress(OSError):
                _delete_if_abandoned(Path(root, name))


_sweep_once = lru_cache(maxsize=8)(sweep)


def _claim(path: Path, lock: ExitStack) -> bool:
    """Makes and locks the folder. False where another process swept it between the two."""
    path.mkdir(0o700)
    try:
        return _is_at(lock.enter_context(locked(path / _LOCK)), path / _LOCK)
    except FileNotFoundError:
        return False
    except OSError:
        return True  # where nothing can be locked, nothing is swept


def _is_at(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())


def _delete(path: Path, lock: ExitStack, owner: int) -> None:
    lock.close()
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _delete_if_abandoned(path: Path) -> None:
    if path.is_symlink() or (sys.platform != "win32" and path.lstat().st_uid != os.getuid()):
        return
    with locked(path / _LOCK, waits=False) as file:
        if _is_at(file, path / _LOCK):
            shutil.rmtree(path, ignore_errors=True)
    if sys.platform == "win32":  # which deletes no open file
        (path / _LOCK).unlink()
        path.rmdir()
