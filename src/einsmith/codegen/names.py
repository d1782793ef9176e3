"""Identifiers for generated code: close to the user's names, and never able to be code."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable

_LONGEST = 40


class Names:
    """Hands out distinct ASCII identifiers, none of them in `reserved` or `is_reserved`."""

    def __init__(
        self, reserved: Iterable[str], is_reserved: Callable[[str], bool] = lambda name: False
    ) -> None:
        self._is_reserved = is_reserved
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}
        self._given: dict[Hashable, str] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:_LONGEST]
        if not stem[:1].isalpha() or self._is_reserved(stem):
            stem = f"v{stem}"
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def of(self, key: Hashable, hint: str) -> str:
        """The same identifier each time that `key` is asked for."""
        if key not in self._given:
            self._given[key] = self.fresh(hint)
        return self._given[key]


def bare(text: str) -> str:
    """Without the brackets around the whole of it."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if at == len(text) - 1 and at > 0 else text
    return text
