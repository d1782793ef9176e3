"""A table of the time that each of PyTorch's operators takes, on any device."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from einsmith.runtime.error_flags import synchronize


class OperatorTimes(TorchDispatchMode):
    """It waits for the device after each call, so launches no longer overlap the host's work."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _wait()
        began = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        _wait()
        self.seconds[func.name().partition(".")[0]].append(time.perf_counter() - began)
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        print(self)

    def __str__(self) -> str:
        rows = sorted(self.seconds.items(), key=lambda row: -sum(row[1]))
        lines = [f"{name:40} {len(laps):8} {sum(laps) * 1e3:12.3f}" for name, laps in rows]
        return "\n".join([f"{'operator':40} {'calls':>8} {'total ms':>12}", *lines])


def _wait() -> None:
    synchronize()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize(torch.cuda.current_device())
