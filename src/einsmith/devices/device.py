"""What the compiler knows of a device."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """Loaded from `profiles/`, and corrected by detection where the device is present."""

    target: str
    """The name of its back end, such as cpu or cuda."""
    arch: str
    """The profile's name, as in `cuda:sm_90` or `cpu:avx2`."""
    name: str
    """The model, as tuning records name it."""
    units: int
    """Multiprocessors, or the threads that a CPU kernel uses."""
    features: tuple[str, ...]
    """Instruction-set extensions that code may use, in the compiler's spelling."""
    types: tuple[str, ...]
    """Element types with conversions in hardware. The rest are emulated."""
    bandwidth: float
    """Bytes a second, to and from main memory."""
    flops: tuple[tuple[str, float], ...]
    """Peak operations a second on the whole device, by operand type."""
    local_bytes: int
    """Shared memory that one block may use, or a core's first-level data cache."""
    cache_bytes: int
    """The second-level cache: a GPU's whole, or one core's."""
    registers: int
    """32-bit registers in a multiprocessor, or a core's vector registers."""
    vector_bytes: int = 16
    warp: int = 1
    max_threads: int = 1
    """Threads in one block."""
    refused: tuple[str, ...] = ()
    """Element types that can be neither run nor emulated exactly."""
    max_buffers: int = 0
    """The tensors that one kernel may take, or 0 for any number."""
    max_buffer_bytes: int = 0
    """The bytes that one tensor may span, or 0 for all of memory."""
    cuda_major: int = 0
    """The CUDA release of an NVIDIA GPU's driver, such as 12, or 0 where that is unknown."""

    @property
    def is_gpu(self) -> bool:
        return self.target != "cpu"

    def peak(self, label: str) -> float:
        rates = dict(self.flops)
        return rates.get(label, rates["float32"])
