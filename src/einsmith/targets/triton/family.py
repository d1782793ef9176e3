"""The Triton family."""

from einsmith.targets.family import Family
from einsmith.targets.triton.emit import emit
from einsmith.targets.triton.space import space_for

TRITON = Family("", "triton", "triton", space_for, emit)
