"""One measurement per device at a time, among all the processes that share a store."""

from __future__ import annotations

import os
import socket
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from einsmith import settings
from einsmith.runtime.codec import key_of
from einsmith.runtime.locks import file_lock


@dataclass(frozen=True)
class Turn:
    target: str
    index: int = 0
    is_shared: bool = False
    """Builds may go on beside one another, but not beside a measurement of the same cores."""

    def taken(self) -> AbstractContextManager[None]:
        folder = settings.cache_dir() / "turns"
        with suppress(OSError):  # a store that cannot be written must not stop a tuning
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
        return file_lock(folder / self._hardware, self.is_shared)

    @property
    def _hardware(self) -> str:
        """A name that does not depend on how this process numbers the devices."""
        part: object = self.index
        if self.target == "cpu":
            part = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
        elif visible := settings.visible_devices(self.target)[self.index :]:
            part = visible[0]
        return f"{self.target}-{key_of(socket.gethostname(), str(part))[:16]}"
