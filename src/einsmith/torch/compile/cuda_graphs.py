"""Captures CUDA graphs through PyTorch, whose allocator must know of a vendor library's calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class TorchGraphCapture:
    is_capturing = staticmethod(torch.cuda.is_current_stream_capturing)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None

    def run_and_capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        current = torch.cuda.current_stream(self._device)
        is_new, graph = self._stream is None, torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if is_new:  # a vendor library sets itself up for each stream, which no graph can hold
                self._stream.wait_stream(current)
                launch()
                current.wait_stream(self._stream)
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        if not is_new:  # a second run would update an input twice
            graph.replay()
        return graph.replay

    def copy(self, target: int, source: int, size: int) -> None:
        borrow: Any = torch._C._construct_storage_from_data_pointer
        borrow(target, self._device, size).copy_(borrow(source, self._device, size))
