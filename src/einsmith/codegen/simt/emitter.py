"""The SIMT emitter in one dialect, as a back end offers it."""

from __future__ import annotations

from functools import partial

from einsmith.codegen.emitter import Emitter
from einsmith.codegen.simt.dialect import Dialect
from einsmith.codegen.simt.emit import emit
from einsmith.codegen.simt.schedule import SimtSchedule
from einsmith.codegen.simt.space import space_for


def simt_emitter(dialect: Dialect) -> Emitter:
    return Emitter(
        "simt",
        "native",
        dialect.language,
        SimtSchedule,
        partial(space_for, dialect=dialect),
        partial(emit, dialect=dialect),
    )
