"""PyTorch's random generators, as the operator library's."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import torch

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.ops.array import require
from einsmith.ops.generators import RandomStream
from einsmith.ops.philox import signed
from einsmith.torch.nesting import inside

_advancing = threading.Lock()


@dataclass(frozen=True)
class TorchGenerator:
    generator: torch.Generator | None = None
    """None for the device's default one."""

    def stream(self, device: str, index: int) -> RandomStream:
        generator = self.generator
        device = "cpu" if device == PRIVATE_TYPE else device  # which has no generator of its own
        if generator is not None:
            is_local = isinstance(generator, torch.Generator) and generator.device.type == device
            require(is_local, "the generator is another device's")
        if device == "cpu":
            return RandomStream(lambda: _fresh_seed(generator))

        def source() -> torch.Generator:
            return generator or torch.cuda.default_generators[index]

        return RandomStream(lambda: signed(source().initial_seed()), lambda: _next_block(source()))


def _fresh_seed(generator: torch.Generator | None) -> int:
    """The CPU's generator has no counter to advance, so each call draws a key from it."""
    with inside():
        bits = torch.empty((), dtype=torch.int64, device="cpu")
        return int(bits.random_(-(2**63), None, generator=generator))


def _next_block(generator: torch.Generator) -> int:
    # A graph would replay one offset. ATen keeps its own in the graph's memory.
    require(not torch.cuda.is_current_stream_capturing(), "a CUDA graph is being captured")
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
    return offset // 4
