"""`torch.einsmith`: what PyTorch asks of a device's module, as `torch.cuda` has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from einsmith.api.pytorch import PRIVATE_TYPE
from einsmith.runtime.error_flags import synchronize_device
from einsmith.torch.private_device import fallback, memory


class DeviceModule:
    """Random operators draw their keys from the CPU's generator, so its seed and state are ours."""

    log = fallback.log

    def __init__(self) -> None:
        self._index = 0

    def resolved(self, device: Any) -> torch.device:
        """With the current index, where it is ours and has none."""
        device = (
            torch.device(PRIVATE_TYPE, device) if isinstance(device, int) else torch.device(device)
        )
        is_open = device.type == PRIVATE_TYPE and device.index is None
        return torch.device(PRIVATE_TYPE, self._index) if is_open else device

    def current_device(self) -> int:
        return self._index

    def set_device(self, device: Any) -> None:
        self._index = self.resolved(device).index

    @contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self._index
        self.set_device(PRIVATE_TYPE if device is None else device)
        try:
            yield
        finally:
            self._index = before

    def device_count(self) -> int:
        """Indices stand for targets, with gaps. Using one that is absent says so."""
        return max([self._index + 1, 2, *(index + 1 for index in memory.pools)])

    def get_device_name(self, device: Any = PRIVATE_TYPE) -> str:
        return memory.pool_of(self.resolved(device)).driver.device.name

    def synchronize(self, device: Any = None) -> None:
        """Waits for a device, or for all that are in use, and raises for a bad index."""
        pools = (
            [*memory.pools.values()] if device is None else [memory.pool_of(self.resolved(device))]
        )
        for pool in pools:
            synchronize_device(pool.driver)

    def memory_allocated(self, device: Any = PRIVATE_TYPE) -> int:
        return memory.pool_of(self.resolved(device)).lent_bytes

    def empty_cache(self) -> None:
        for pool in memory.pools.values():
            pool.clear()

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False


module = DeviceModule()
