"""Which configuration to try next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from einsmith.targets.compiler import Compiler, Move
from einsmith.targets.config import Config

_EXPLORING = 0.4
"""The share of the budget that goes to the cost model's ranking before local search leads."""
_LEADERS = 4


class Search:
    """The given configurations, then the cost model's rivals, then the fastest's neighbours."""

    def __init__(self, compiler: Compiler, first: Iterable[Config], explores: bool) -> None:
        self._compiler = compiler
        self._first = deque(first)
        self._default = self._first[0]
        self._explores = explores
        self._offered: set[Config] = set()
        self._times: dict[Config, float] = {}
        self._ranked: dict[object, deque[Move]] = {}
        self._neighbours: dict[Config, deque[Move]] = {}

    def record(self, config: Config, seconds: float) -> None:
        self._times[config] = seconds

    def propose(self, spent: float) -> Config | None:
        """A configuration not yet offered, or None until more times are recorded."""
        while self._first:
            if config := self._offer(self._first.popleft()):
                return config
        if not self._explores:
            return None
        leaders = self._leaders()
        is_fourth = len(self._offered) % 4 == 0
        if spent < _EXPLORING or is_fourth:
            return self._next_ranked(leaders) or self._next_neighbour(leaders)
        return self._next_neighbour(leaders) or self._next_ranked(leaders)

    def _leaders(self) -> list[Config]:
        return sorted(self._times, key=self._times.__getitem__) or [self._default]

    def _next_ranked(self, leaders: list[Config]) -> Config | None:
        """From the best fusion level, and now and then from another that is close behind."""
        bases = list({config.fusion: config for config in reversed(leaders)}.values())
        bases.sort(key=leaders.index)
        if len(bases) > 1 and len(self._offered) % 3 == 0:
            is_close = self._times[bases[1]] < 1.5 * self._times[bases[0]]
            bases[:2] = bases[1::-1] if is_close else bases[:2]
        for base in bases:
            if base.fusion not in self._ranked:
                self._ranked[base.fusion] = deque(self._compiler.ranked(base))
            if config := self._next(base, self._ranked[base.fusion]):
                return config
        return None

    def _next_neighbour(self, leaders: list[Config]) -> Config | None:
        for base in leaders[:_LEADERS]:
            if base not in self._neighbours:
                self._neighbours[base] = deque(self._compiler.neighbours(base))
            if config := self._next(base, self._neighbours[base]):
                return config
        return None

    def _next(self, base: Config, moves: deque[Move]) -> Config | None:
        while moves:
            if config := self._offer(self._compiler.apply(base, moves.popleft())):
                return config
        return None

    def _offer(self, config: Config | None) -> Config | None:
        if config is None or config in self._offered:
            return None
        self._offered.add(config)
        return config
