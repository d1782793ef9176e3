"""Who has asked for operators to be routed, which ones, and the counts that each is owed."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

from einsmith.torch.eager.names import plain_name


class Counts(Counter[str]):
    """Calls by operator, as `add` or `add_`. `aten::add` and `aten.add.Tensor` work too."""

    def __missing__(self, key: Any) -> int:
        return self.get(plain_name(key), 0)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(plain_name(key))


class Log:
    """What became of each call. Views and allocations compute nothing, and are not counted."""

    def __init__(self) -> None:
        self.served = Counts()
        self.fallbacks = Counts()
        self.reasons: dict[str, str] = {}
        """Why each operator last went to ATen."""
        self._lock = threading.RLock()

    def note_served(self, name: str) -> None:
        with self._lock:
            self.served[name] = self.served.get(name, 0) + 1

    def note_fallback(self, name: str, reason: str) -> None:
        with self._lock:
            self.fallbacks[name] = self.fallbacks.get(name, 0) + 1
            self.reasons[name] = reason

    def clear(self) -> None:
        with self._lock:
            for each in (self.served, self.fallbacks, self.reasons):
                each.clear()

    def __str__(self) -> str:
        with self._lock:
            lines = [f"{self.served.total()} calls served, {self.fallbacks.total()} left to ATen"]
            left = self.fallbacks.most_common()
            return "\n".join(lines + [f"  {n} x {name}: {self.reasons[name]}" for name, n in left])


@dataclass(frozen=True, eq=False)
class Session:
    log: Log
    excluded: frozenset[str]


class _Sessions(threading.local):
    """A call is counted in each session that applies to its thread. The last one filters it."""

    shared: tuple[Session, ...] = ()
    """Every open session, set on the class: what applies to a thread that has opened none."""
    own: tuple[Session, ...] = ()


sessions = _Sessions()
