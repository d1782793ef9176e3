"""The words in which a graph's kernels report a bad index or value."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from einsmith.runtime import faults
from einsmith.runtime.executable import Executable, fault_message


class HostErrorFlags:
    """Each call has words of its own, so that no thread takes another's fault."""

    def __init__(self) -> None:
        self._messages: list[Sequence[str]] = []

    def place(self, executable: Executable) -> int:
        """Where a launch's words lie, in bytes from the start of a call's."""
        offset = len(self._messages) * ctypes.sizeof(ctypes.c_int32)
        if executable.can_fault:
            self._messages += executable.messages
        return offset

    def blank(self) -> ctypes.Array[ctypes.c_int32]:
        return (ctypes.c_int32 * len(self._messages))()

    def check(self, words: ctypes.Array[ctypes.c_int32]) -> None:
        if any(words):
            raise faults.error_for(fault_message(self._messages, words) or "")


class DeviceErrorFlags:
    """A GPU runs ahead of the host, so its words stay in one place and are seen at a later call."""

    def __init__(self) -> None:
        self._watches: dict[Executable, faults.Watch] = {}

    def place(self, executable: Executable) -> int:
        """The address of a launch's words."""
        faults.enrol(executable.driver)
        if not executable.can_fault:
            return 0
        if executable not in self._watches:  # a new dict, since another thread may be in `check`
            self._watches = {**self._watches, executable: faults.watch(executable, self)}
        return self._watches[executable].address

    def check(self) -> None:
        raised = [watch.take() for watch in self._watches.values() if not watch.is_clear()]
        if message := next(filter(None, raised), None):
            raise faults.error_for(message)
