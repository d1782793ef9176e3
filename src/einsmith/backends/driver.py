"""What a back end gives the runtime and the tuner: builds, memory, launches and a clock."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from einsmith.codegen.source import Source
from einsmith.devices.device import Device
from einsmith.errors import TargetError
from einsmith.ir.expr import Param

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

ALIGNMENT = 256
"""Every allocation starts at a multiple of this many bytes."""


class CompilerCrash(TargetError):
    """Another project's compiler failed on one of our kernels, as Triton does on some tiles."""


class LoadError(TargetError):
    """The device's driver refused a binary, as it does one from a compiler that is too new."""


@dataclass(frozen=True)
class Binary:
    code: bytes
    facts: Mapping[str, Any]
    """What a launch must know of the build, as JSON values."""


class Builder(Protocol):
    """Turns source into a binary. It needs no device."""

    def toolchain(self, device: Device) -> str:
        """Everything besides the source that decides the binary: compiler version and flags."""

    def build(self, source: Source, device: Device) -> Binary: ...


Launch: TypeAlias = Callable[..., Any]
"""`launch(stream, faults, *addresses, *params)` runs every kernel in order.

`faults` is the address of one int32 for each kernel, or 0 where no kernel takes an error flag.
"""


class Linked(Protocol):
    """Kernels loaded on a device."""

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        """Fixes the symbols. Callers keep the result, which may be called from any thread."""


@runtime_checkable
class JoinsLaunches(Protocol):
    """A driver that can run several launches in one call, with nothing between them."""

    def join(self, launches: Sequence[Launch], is_whole: bool = False) -> Launch | None:
        """It takes the arguments of each in turn. None if one is not as the driver bound it.

        A whole model has no framework's kernels near it.
        """


class Memory(Protocol):
    """An allocation, aligned to `ALIGNMENT` and freed with this object."""

    @property
    def address(self) -> int: ...

    def write(self, data: Bytes, offset: int = 0) -> None: ...

    def read(self, offset: int, size: int) -> Bytes: ...

    def fill(self, byte: int) -> None: ...


class Driver(Protocol):
    """A device that is present. It needs no PyTorch."""

    @property
    def device(self) -> Device: ...

    @property
    def uses_host_memory(self) -> bool: ...

    def link(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> Linked:
        """`tensors` and `params` give the order of a launch's addresses and scalars."""

    def allocate(self, size: int) -> Memory: ...

    def allocate_shared(self, size: int) -> Memory:
        """Zeroed memory that kernels and the host both reach at `address`, for error flags."""

    def synchronize(self) -> None: ...

    def time(self, calls: Sequence[Callable[[int], None]], budget: float) -> float:
        """The median seconds of one call, taking them in turn for about `budget` seconds.

        Each call is given the stream to launch on.
        """
