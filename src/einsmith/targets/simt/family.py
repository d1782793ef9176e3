"""The SIMT family in one dialect, as a back end offers it."""

from __future__ import annotations

from functools import partial

from einsmith.targets.family import Family
from einsmith.targets.simt.dialect import Dialect
from einsmith.targets.simt.emit import emit
from einsmith.targets.simt.space import space_for


def simt_family(dialect: Dialect) -> Family:
    return Family(
        "simt",
        "native",
        dialect.language,
        partial(space_for, dialect=dialect),
        partial(emit, dialect=dialect),
    )
