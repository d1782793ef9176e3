"""Hosts that take turns at one kind of work, which outlives the loss of any of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from einsmith.tune.workers import Host, Lost

_Result = TypeVar("_Result")


class Crew:
    def __init__(self, recruit: Callable[[], Sequence[Host]], in_rotation: bool = False) -> None:
        """`recruit` gives at least one host, or raises. It is asked again when all are lost.

        Unless in rotation, the host that worked last goes first, so a short task starts few.
        """
        self._in_rotation = in_rotation
        self._recruit = recruit
        self._hosts = list(recruit())
        self._free = self._hosts[::-1]
        self._changed = threading.Condition()
        self._is_closed = False

    @property
    def size(self) -> int:
        return max(len(self._hosts), 1)

    def start(self) -> None:
        for host in self._hosts:
            host.start()

    def assign(self, work: Callable[[Host], _Result]) -> _Result:
        """Waits for a free host. Where that is lost, the work begins again on another."""
        while True:
            host = self._take()
            try:
                return work(host)
            except Lost:
                host.close()
                with self._changed:
                    self._hosts.remove(host)
            finally:
                with self._changed:
                    if host in self._hosts:
                        self._free.insert(0 if self._in_rotation else len(self._free), host)
                    self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            hosts = list(self._hosts)
        for host in hosts:
            host.close()

    def _take(self) -> Host:
        with self._changed:
            self._changed.wait_for(lambda: self._free or not self._hosts)
            if not self._hosts:
                if self._is_closed:
                    raise Lost("the tuning is over")
                self._hosts = list(self._recruit())
                self._free = self._hosts[::-1]
            return self._free.pop()
