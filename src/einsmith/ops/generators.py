"""Where each call of a random operator gets its seed."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class RandomStream:
    """Each function is called once in a call of the program, and gives an int64."""

    seed: Callable[[], int]
    block: Callable[[], int] | None = None
    """Advances the counter of a generator whose seed stays the same."""


class Generator(Protocol):
    def stream(self, device: str, index: int) -> RandomStream:
        """Raises `Declined` if it cannot serve that device."""


class SeededGenerator:
    """Draws a new seed for each call. Without `seed`, it starts from the system's entropy."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.SystemRandom() if seed is None else random.Random(seed)

    def stream(self, device: str, index: int) -> RandomStream:
        return RandomStream(lambda: self._random.randrange(-(2**63), 2**63))
