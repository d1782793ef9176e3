"""A sign test of whether a candidate is faster than the default, under noisy timings."""

from __future__ import annotations

import statistics
from collections.abc import Callable

LEAST_GAIN = 1.005
"""A smaller lead over the default is noise."""

MOST_PAIRS = 21
_LEAST_PAIRS = 3
_DECISIVE_LEAD = 5
"""A rival that takes a pair with a chance of p < 1/2 gets so far ahead with one of at most
(p / (1 - p)) ** 5, whatever the noise's distribution."""
_CLEAR_GAIN = 1.1
"""What the median pair must show, where the sign test ends before either side is that far ahead."""


def rival_wins(
    time_default: Callable[[], float], time_rival: Callable[[], float], is_late: Callable[[], bool]
) -> bool:
    """A sequential sign test on pairs of new timings.

    The times that made the rival the fastest of many cannot serve, since luck had a part in that.
    """
    gains: list[float] = []
    while len(gains) < _LEAST_PAIRS or (len(gains) < MOST_PAIRS and not is_late()):
        if len(gains) % 2:  # neither always follows the other, so a drift favours neither
            default, rival = time_default(), time_rival()
        else:
            rival, default = time_rival(), time_default()
        gains.append(default / rival)
        lead = sum(1 if gain > LEAST_GAIN else -1 for gain in gains)
        if abs(lead) >= _DECISIVE_LEAD:
            return lead > 0
    return statistics.median(gains) > _CLEAR_GAIN
