"""Bounds how many kernels a process holds, so that the others can be unloaded."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from einsmith.runtime.locks import Lock

_Value = TypeVar("_Value")


class RecentlyUsed(Generic[_Value]):
    """A mapping that forgets its least recently used entry. Any thread may use it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: dict[Hashable, _Value] = {}
        self._lock = Lock()

    def use(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        with self._lock:
            value = self._entries[key] = self._entries.pop(key) if key in self._entries else make()
            if len(self._entries) > self._most:
                del self._entries[next(iter(self._entries))]
            return value

    def values(self) -> list[_Value]:
        """The most recently used last."""
        with self._lock:
            return list(self._entries.values())
