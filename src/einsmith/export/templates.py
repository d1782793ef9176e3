"""The C that every export shares, kept in `runtime/`."""

from __future__ import annotations

from pathlib import Path
from string import Template


def shared_text(file: str) -> str:
    return (Path(__file__).with_name("runtime") / file).read_text(encoding="utf-8")


def template(file: str, /, **values: str) -> str:
    return Template(shared_text(file)).substitute(values)
