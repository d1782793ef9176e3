"""The driver of an AMD GPU. It needs HIP's runtime alone: neither PyTorch nor Triton."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from einsmith.backends.cuda.context import CudaContext
from einsmith.backends.cuda.driver import CudaDriver
from einsmith.backends.driver import Binary, Launch, Linked
from einsmith.backends.rocm.hosted import HostedCall
from einsmith.backends.rocm.library import OFFLINE, HipConstant, HipLibrary
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.codegen.source import HOSTED_LANGUAGE, Source
from einsmith.devices.device import Device
from einsmith.devices.profiles import load_profile
from einsmith.devices.rates import with_units
from einsmith.errors import TargetError
from einsmith.ir.expr import Param


class HipContext(CudaContext):
    library: HipLibrary
    maker = "AMD"
    advice = f"check rocminfo, HIP_VISIBLE_DEVICES, and that you may open /dev/kfd; {OFFLINE}"

    def _attribute(self, name: str) -> int:
        attribute = HipConstant[f"hipDeviceAttribute{name}"]
        return self.library.number("cuDeviceGetAttribute", attribute, self._ordinal)

    def _detect(self, name: str) -> Device:
        arch = self.library.architecture(self._ordinal)
        profile = load_profile("rocm", arch)
        with suppress(TargetError):  # HIP's memory clock says little of GDDR's bandwidth
            if (model := load_profile("rocm", name)).arch == arch:
                profile = model
        # On RDNA, HIP counts pairs of compute units.
        units = self._attribute("MultiprocessorCount") * (2 if profile.warp == 32 else 1)
        return replace(
            with_units(profile, units),
            name=name or arch,
            local_bytes=self._attribute("MaxSharedMemoryPerBlock"),
            cache_bytes=max(self._attribute("L2CacheSize"), profile.cache_bytes // 8),
        )


class RocmDriver(CudaDriver):
    def __init__(self, index: int = 0, library: HipLibrary | None = None) -> None:
        self._open(index, HipContext(library or HipLibrary(), index))

    def link(
        self,
        kernels: Sequence[tuple[Source, Binary]],
        tensors: Sequence[str],
        params: Sequence[Param],
    ) -> Linked:
        parts: list[tuple[Linked, int]] = []
        runs = groupby(enumerate(kernels), lambda pair: pair[1][0].language == HOSTED_LANGUAGE)
        for is_hosted, group in runs:
            positions, run = zip(*group, strict=True)
            if is_hosted:
                parts += [(HostedCall(self._context, s, binary, tensors), 0) for s, binary in run]
            else:
                parts.append((super().link(run, tensors, params), positions[0] * FAULT_BYTES))
        return parts[0][0] if len(parts) == 1 else _InTurn(parts)

    def _load(self, binary: Binary) -> int:
        """A kernel may use all of the shared memory without asking."""
        with self._context.current() as hip:
            return self._load_module(hip, binary)


@dataclass(frozen=True)
class _InTurn:
    parts: Sequence[tuple[Linked, int]]
    """Each with the offset of its first error flag."""

    def bind(self, sizes: Mapping[str, int]) -> Launch:
        bound = [(linked.bind(sizes), offset) for linked, offset in self.parts]

        def launch(stream: int, faults: int, *values: Any) -> None:
            for part, offset in bound:
                part(stream, faults and faults + offset, *values)

        return launch
