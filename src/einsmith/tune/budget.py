"""How long a search may go on."""

from __future__ import annotations

import math
import numbers
import time
from dataclasses import dataclass

from einsmith.errors import ProgramError

DEFAULT_SECONDS = 10.0


@dataclass(frozen=True)
class Budget:
    """Whichever limit comes first ends the search. One that was not set is infinite."""

    seconds: float
    trials: float
    began: float

    @staticmethod
    def start(seconds: object, trials: object) -> Budget:
        time_limit = DEFAULT_SECONDS if trials is None else math.inf
        count_limit = math.inf
        if seconds is not None:
            is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
            time_limit = float(seconds) if is_number else math.nan  # type: ignore[arg-type]
            if not 0 < time_limit < math.inf:
                raise ProgramError(f"seconds must be a positive number, not {seconds!r}")
        if trials is not None:
            if not isinstance(trials, numbers.Integral) or isinstance(trials, bool) or trials < 1:
                raise ProgramError(f"trials must be a positive integer, not {trials!r}")
            count_limit = int(trials)
        return Budget(time_limit, count_limit, time.monotonic())

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def remaining(self) -> float:
        return self.seconds - self.elapsed

    def spent(self, tried: int) -> float:
        """The share of the budget that is gone."""
        return min(max(self.elapsed / self.seconds, tried / self.trials), 1.0)
