"""Identifiers that are safe in C."""

from __future__ import annotations

import re

from einsmith.codegen.names import Names

_RESERVED = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else
    enum extern false float for goto if inline int linux long nullptr register restrict return
    short signed sizeof static static_assert struct switch thread_local true typedef typeof
    typeof_unqual union unix unsigned void volatile while NULL WIN32 WIN64 WINNT
    block blocks failed fault lane threads workspace
"""
# Our helpers and vector types, and whatever <stdint.h> may define.
_TAKEN = re.compile(r"es(_|$)|[fiu]\d+x\d+$|.*_t$|U?INT\w*_C$|.*_(MAX|MIN|WIDTH)$")


class CNames(Names):
    """Library functions are called by their `__builtin_` names, so a user's may hide them."""

    def __init__(self) -> None:
        super().__init__(_RESERVED.split())

    def fresh(self, hint: str) -> str:
        name = super().fresh(hint)
        return super().fresh(f"v_{name[:32]}_v") if _TAKEN.match(name) else name
