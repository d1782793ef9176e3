"""A group of workers for one kind of work. A lost worker's task moves to another."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from einsmith.tune.workers import Lost, Worker

_Result = TypeVar("_Result")


class WorkerGroup:
    def __init__(
        self, make_workers: Callable[[], Sequence[Worker]], in_rotation: bool = False
    ) -> None:
        """`make_workers` gives at least one worker, or raises. It is asked again when all are lost.

        Unless in rotation, the worker that worked last goes first, so a short task starts few.
        """
        self._in_rotation = in_rotation
        self._make_workers = make_workers
        self._workers = list(make_workers())
        self._free = self._workers[::-1]
        self._changed = threading.Condition()
        self._is_closed = False

    @property
    def size(self) -> int:
        return max(len(self._workers), 1)

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def assign(self, work: Callable[[Worker], _Result]) -> _Result:
        """Waits for a free worker. Where that is lost, the work begins again on another."""
        while True:
            worker = self._take()
            try:
                return work(worker)
            except Lost:
                worker.close()
                with self._changed:
                    self._workers.remove(worker)
            finally:
                with self._changed:
                    if worker in self._workers:
                        self._free.insert(0 if self._in_rotation else len(self._free), worker)
                    self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            workers = list(self._workers)
        for worker in workers:
            worker.close()

    def _take(self) -> Worker:
        with self._changed:
            self._changed.wait_for(lambda: self._free or not self._workers)
            if not self._workers:
                if self._is_closed:
                    raise Lost("the tuning is over")
                self._workers = list(self._make_workers())
                self._free = self._workers[::-1]
            return self._free.pop()
