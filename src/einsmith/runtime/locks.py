"""Sharing among threads and processes that survives a fork, whatever other threads were doing."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class slow_property(Generic[_Value]):
    """A cached property without the lock that Python 3.11's shares among all instances."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class Lock:
    """Re-entrant, and open in a forked child."""

    def __init__(self) -> None:
        self.renew()
        _locks.add(self)

    def renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


@contextmanager
def file_lock(path: Path, is_shared: bool = False) -> Iterator[None]:
    """The system lets go of it however its holder ends. Where it cannot be had, work goes on."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("a+b"))
            if sys.platform == "win32":
                import msvcrt

                # The first byte's lock, which ends when the file is closed.
                handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
                flags, place = 0 if is_shared else 2, (ctypes.c_uint64 * 4)()
                ctypes.windll.kernel32.LockFileEx(handle, flags, 0, 1, 0, place)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child has it open too
        yield


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew_all() -> None:
    for lock in _locks:
        lock.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
