"""Text as people save, mistype and read it."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable
from typing import IO, Any

from einsmith.errors import Error

_DOS_END_OF_FILE = "\x1a"
_LONGEST_WORD = 60


def read_text(file: IO[bytes], name: object, most_bytes: int, refusal: type[Error] = Error) -> str:
    """Unicode, told apart as JSON's readers do it. Any other encoding would be a guess."""
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise refusal(f"{name} is too large: it may have at most {most_bytes:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        byte, encoding = error.object[error.start], error.encoding.upper()
        cause = f"line {line} is not valid {encoding}, at the byte 0x{byte:02x}"
    else:
        if "\0" not in text:
            return text.rstrip(_DOS_END_OF_FILE)
        cause = "it holds zero bytes, as binary files do"
    raise refusal(
        f"{name} is not a text file in UTF-8, or in UTF-16 with a byte-order mark: {cause}."
        " Save it as UTF-8"
    )


def likely(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a slip for, or a short or long form of.

    Slips seldom change a word's first letter, and a short word is one slip from many others: so
    `sqr` suggests `sqrt`, but `selu` does not suggest `relu`.
    """
    word = word[:_LONGEST_WORD].casefold()
    ranked = [(cost, choice) for choice in choices if (cost := _cost(word, choice.casefold()))]
    return min(ranked)[1] if ranked else None


def _cost(word: str, choice: str) -> tuple[int, int] | None:
    """Lower is likelier. Among equal slips, a word that was cut short or ran on comes first."""
    gap, shorter = abs(len(word) - len(choice)), min(len(word), len(choice))
    if word.replace("_", "") == choice.replace("_", ""):
        return 0, gap
    is_cut, runs_on = choice.startswith(word), word.startswith(choice)
    ours, theirs = (sorted(filter(str.isdigit, each)) for each in (word, choice))
    if ours and theirs and ours != theirs and not is_cut:
        return None  # `int4` is another type than `int8`
    ends_alike = word[:2] + word[-1:] == choice[:2] + choice[-1:]
    allowed = int(gap == 1) if shorter < 3 else 1 + (len(choice) > (4 if ends_alike else 6))
    starts_alike = word[:1] == choice[:1] or word[1::-1] == choice[:2] or shorter > 4
    if gap <= allowed and starts_alike and (slips := _slips(word, choice)) <= allowed:
        return slips, 0 if is_cut else 1 if runs_on else 2
    is_part = is_cut or (runs_on and "_" not in word[shorter:])
    return (3, gap) if is_part and shorter >= max(3, gap) else None


def _slips(first: str, second: str) -> int:
    """Letters added, dropped, changed or swapped: the restricted Damerau-Levenshtein distance."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and (letter, other) == (second[j - 2], first[i - 2]):
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


class Shown:
    """Makes a notebook show what `print` would, in a fixed font and with its lines."""

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


class Listing(Shown, str):
    """Text for people to read, which a prompt shows without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)
