"""One measurement per device at a time, among all the processes that share a store."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from einsmith import settings
from einsmith.runtime.codec import key_of


@dataclass(frozen=True)
class Turn:
    """A lock on a file, which the system lets go of however its holder ends."""

    target: str
    index: int = 0
    is_shared: bool = False
    """Builds may go on beside one another, but not beside a measurement of the same cores."""

    @contextmanager
    def taken(self) -> Iterator[None]:
        with ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):  # a store that cannot be written must not stop a tuning
                    folder = settings.cache_dir()
                    folder.mkdir(0o700, parents=True, exist_ok=True)
                    (folder / "turns").mkdir(exist_ok=True)
                    file = stack.enter_context((folder / "turns" / self._hardware).open("ab"))
                    fcntl.flock(file, fcntl.LOCK_SH if self.is_shared else fcntl.LOCK_EX)
            yield

    @property
    def _hardware(self) -> str:
        """A name that does not depend on how this process numbers the devices."""
        part: object = self.index
        if self.target == "cpu":
            part = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
        elif visible := settings.visible_devices(self.target)[self.index :]:
            part = visible[0]
        return f"{self.target}-{key_of(socket.gethostname(), str(part))[:16]}"
