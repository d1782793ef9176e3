"""Generated code, and how to call it: what the compiler hands to the runtime."""

from __future__ import annotations

from dataclasses import dataclass
from operator import mul
from typing import TypeAlias

from einsmith.ir.expr import Param, Size, Sym, Tensor
from einsmith.ir.program import Program, Repeat

HOSTED_LANGUAGE = "ck"
"""That of a vendor's C++ which launches its own kernels. See `rocm/hosted.py`."""
SHARED_BLOCKS = "es_shared_blocks"
"""In a CPU kernel that a team of threads can run block by block, the function that counts them."""


@dataclass(frozen=True)
class Descriptor:
    """A tiled view of a tensor for TMA. Outside it, reads give zero."""

    tensor: Tensor
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In elements; the last is 1."""
    block: tuple[int, ...]
    steps: tuple[int, ...] = ()
    """Where a box skips elements, the distance between those that it takes along each dimension."""
    to_tf32: bool = False
    """Whether TMA rounds float32 to the nearest TF32 as it loads. A matrix unit would truncate."""

    @property
    def reach(self) -> tuple[int, ...]:
        """The box's sides with the elements that it skips."""
        return tuple(map(mul, self.block, self.steps)) if self.steps else self.block


@dataclass(frozen=True)
class ErrorFlag:
    """The address of an int32, zero until the kernel writes a fault's code to it."""


@dataclass(frozen=True)
class Settled:
    """An int32 that is 1 only if no kernel that may still be running writes the named tensors."""

    tensors: tuple[str, ...]


SETTLED = "settled launch"
"""Its value's key among the sizes of a launch. Without one it is 0."""
DRAINS = "draining launch"
"""With this key there, such a kernel starts only on an idle device. Only then does a multiprocessor
take back for its cache what an earlier kernel needed as shared memory."""

Argument: TypeAlias = Tensor | Descriptor | Sym | Param | ErrorFlag | Settled
"""A tensor is passed as the address of its first element. In C a symbol is an int64; in Triton it
is an int32 where its limit allows, and a bool parameter is an int32."""


@dataclass(frozen=True)
class Source:
    """One kernel. `text` stands alone, and defines the function `name`."""

    name: str
    language: str
    """c, triton, cuda, hip, opencl, wgsl or ck."""
    text: str
    arguments: tuple[Argument, ...]
    written: tuple[Tensor, ...]
    blocks: Size
    """The one-dimensional grid. With no blocks, the launch is skipped."""
    faults: tuple[str, ...] = ()
    """The message for each fault code, from 1."""
    warps: int = 4
    stages: int = 1
    overlaps: bool = False
    """It waits for the previous launch by itself, so it may start early (dependent launch)."""
    shared: int = 0
    """Bytes of shared memory that its launch provides, beyond any arrays of fixed size."""
    static_shared: int = 0
    """Bytes in those arrays, where the emitter knows."""
    repeat: Repeat | None = None
    """The loop that it is launched in. The runtime gives that loop's symbol its values."""


@dataclass(frozen=True)
class SourceModule:
    """A program as kernels, to be launched in order.

    A tensor that is no input or output is scratch: the runtime provides it, uninitialised and
    aligned to 256 bytes. Scratch that bears the name of a tensor of the program holds its values,
    though perhaps in a wider type or with other strides.
    """

    program: Program
    launches: tuple[Source, ...]
