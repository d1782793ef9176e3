"""The Triton emitter."""

from einsmith.codegen.emitter import Emitter
from einsmith.codegen.triton.emit import emit, takes_batch
from einsmith.codegen.triton.schedule import TritonSchedule
from einsmith.codegen.triton.space import space_for

TRITON = Emitter("", "triton", "triton", TritonSchedule, space_for, emit, takes_batch=takes_batch)
