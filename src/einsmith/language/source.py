"""A program's text, and errors that point into it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from einsmith.errors import Error, ProgramError
from einsmith.text import likely

Span = tuple[int, int]
"""Where a piece of text starts, and where it stops."""

MAX_CHARACTERS = 1_000_000
MAX_TOKENS = 200_000
MAX_STATEMENTS = 5_000
MAX_NESTING = 100
MAX_AXES = 32
MAX_INLINED = 50_000

TOO_DEEP = (
    f"an expression may be nested at most {MAX_NESTING} deep",
    "Give a part of it a statement of its own.",
)

_LINE_END = re.compile(r"\r\n|\r|\n")
_SHOWN = 60


class InlinedSpan(tuple[int, int]):
    """A place in a function's body, which the statement reaches through a `call` of `function`."""

    function: str
    call: Span

    def __new__(cls, span: Span, function: str = "", call: Span = (0, 0)) -> InlinedSpan:
        self = super().__new__(cls, span)
        self.function, self.call = function, call
        return self


@dataclass(frozen=True)
class ProgramText:
    text: str

    def quote(self, span: Span) -> str:
        words = " ".join(self.text[span[0] : span[1]].split())
        return words if len(words) <= _SHOWN else words[: _SHOWN - 3] + "..."

    def error(
        self, span: Span, message: str, suggestion: str = "", kind: type[Error] = ProgramError
    ) -> Error:
        lines = [self._located(span, message)]
        if isinstance(span, InlinedSpan):
            lines.append(self._located(span.call, f"in this call of `{span.function}`"))
        return kind("\n".join([*lines, suggestion]).rstrip())

    def _located(self, span: Span, message: str) -> str:
        earlier = _LINE_END.split(self.text[: span[0]])
        before = earlier[-1].replace("\ufeff", "")
        after = _LINE_END.split(self.text[span[0] :], maxsplit=1)[0]
        heading = f"line {len(earlier)}, column {len(before) + 1}: {message}"
        before = "..." + before[-_SHOWN:] if len(before) > 2 * _SHOWN else before.lstrip()
        after = after[:_SHOWN] + "..." if len(after) > 2 * _SHOWN else after
        line = "".join(letter if letter.isprintable() else " " for letter in before + after)
        carets = " " * len(before) + "^" * max(1, min(span[1] - span[0], len(after)))
        return f"{heading}\n    {line.rstrip()}\n    {carets}"


class UnlocatedError(Exception):
    """An error in a program, raised without its position in the text. The caller adds that."""

    def __init__(self, message: str, suggestion: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.suggestion = suggestion


def fresh_name(wanted: str, taken: set[str]) -> str:
    """A name like `wanted` that is not in `taken`, and is added to it."""
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}{count}"
    taken.add(name)
    return name


def nearest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A suggestion of the choice that `word` may be a typo for."""
    close = likely(word, choices)
    return f"Did you mean `{close}`?" if close else otherwise
