"""Reading the small files in which users describe their hardware."""

from __future__ import annotations

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from einsmith.errors import TargetError
from einsmith.text import read_text

_MOST_BYTES = 1 << 20
_PLAIN = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u200b\ufeff", "")
)


def read_plain(path: str | Path) -> str:
    """The file's text, with plain quotes, spaces, digits and line ends."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = read_text(file, path, _MOST_BYTES, TargetError)
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return re.sub(r"\r+\n?", "\n", unicodedata.normalize("NFKC", text).translate(_PLAIN))


def read_table(path: str | Path, version: int) -> dict[str, Any]:
    """The entries of a TOML file of that version."""
    try:
        table = tomllib.loads(read_plain(path))
    except (ValueError, RecursionError) as error:
        raise TargetError(f"{path} is not valid TOML: {error}") from None
    found = table.pop("version", None)
    if isinstance(found, int) and found > version:
        raise TargetError(
            f"{path} has version {found}, and this Einsmith reads version {version}:"
            " upgrade Einsmith"
        )
    if found != version:
        raise TargetError(f"{path} must say `version = {version}`")
    return table
