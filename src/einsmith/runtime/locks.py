"""Sharing among threads and processes that survives a fork, whatever other threads were doing."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from einsmith.file_locks import locked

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
    """Where it cannot be had, work goes on."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(locked(path, is_shared))
        yield


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _renew_all() -> None:
    for lock in _locks:
        lock.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
