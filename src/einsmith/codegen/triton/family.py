"""The Triton family."""

from einsmith.codegen.family import Family
from einsmith.codegen.triton.emit import emit
from einsmith.codegen.triton.space import space_for

TRITON = Family("", "triton", "triton", space_for, emit)
