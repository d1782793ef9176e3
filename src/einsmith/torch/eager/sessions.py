"""The open calls of `enable()` and `use()`, each with its excluded operators and its log."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from einsmith.text import Shown
from einsmith.torch.eager.names import plain_name


class Counts(Counter[str]):
    """Calls by operator, as `add` or `add_`. `aten::add` and `aten.add.Tensor` work too."""

    def __missing__(self, key: Any) -> int:
        return self.get(plain_name(key), 0)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(plain_name(key))


class Log(Shown):
    """What became of each call. Views and allocations compute nothing, and are not counted."""

    def __init__(self) -> None:
        # No other thread runs during `+= 1` on one of these, so the counts need no lock.
        self._served: defaultdict[str, int] = defaultdict(int)
        self._fallbacks: defaultdict[str, int] = defaultdict(int)
        self.reasons: dict[str, str] = {}
        """Why each operator last went to ATen."""

    @property
    def served(self) -> Counts:
        """The calls so far that Einsmith's kernels ran."""
        return Counts(self._served.copy())

    @property
    def fallbacks(self) -> Counts:
        """The calls so far that ATen ran."""
        return Counts(self._fallbacks.copy())

    def ran(self, name: str) -> None:
        self._served[name] += 1

    def left(self, name: str, reason: str) -> None:
        self._fallbacks[name] += 1
        self.reasons[name] = reason

    def clear(self) -> None:
        for each in (self._served, self._fallbacks, self.reasons):
            each.clear()

    def __str__(self) -> str:
        served, left = self.served, self.fallbacks
        lines = (f"  {n} x {name}: {self.reasons.get(name)}" for name, n in left.most_common())
        return "\n".join([f"{served.total()} calls served, {left.total()} left to ATen", *lines])


@dataclass(frozen=True, eq=False)
class Session:
    log: Log
    excluded: frozenset[str]
    is_block: bool


class _Sessions(threading.local):
    """A call is counted in each session that applies to its thread. The last one filters it."""

    shared: tuple[Session, ...] = ()
    """Every open session, set on the class: what applies to a thread that has opened none."""
    own: tuple[Session, ...] = ()


sessions = _Sessions()
