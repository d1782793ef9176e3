"""Portable math functions, for a dialect that has none or none good to a few last places."""

from __future__ import annotations

from einsmith.targets.simt.terms import Recipe, call

ELEMENTARY: dict[str, Recipe] = {
    "sigmoid": lambda x: 1 / (1 + call("exp", -x)),
    "rsqrt": lambda x: 1 / call("sqrt", x),
}
