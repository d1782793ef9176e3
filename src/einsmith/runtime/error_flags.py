"""Error flags: an int32 for each kernel, which it sets when a run-time check fails.

On the host each call has flags of its own, and raises before it returns. A GPU runs ahead of the
host, so its flags stay in memory that both can reach, and a later call or `synchronize` raises.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from einsmith.backends.driver import Driver, Memory
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.errors import is_bad_index
from einsmith.runtime.executable import Executable, flagged_message
from einsmith.runtime.locks import Lock

_SLAB_BYTES = 16384

MakeError: TypeAlias = Callable[[str, bool], Exception]
"""Takes a message, and whether it is about an earlier call."""


def error_for(message: str, is_late: bool = False) -> Exception:
    """`IndexError` for what is out of range. Any other bad value is a `RuntimeError`."""
    return IndexError(message) if is_bad_index(message) else RuntimeError(message)


class DeviceFlags:
    """One executable's flags, in memory that the device and the host share."""

    def __init__(self, address: int, messages: Sequence[Sequence[str]]) -> None:
        self.address = address
        self.messages = messages
        self.words = (ctypes.c_int32 * len(messages)).from_address(address)
        self.clear = bytes(self.words)

    def take(self) -> str | None:
        """What a kernel has reported since the last time, if anything."""
        message = flagged_message(self.messages, self.words)
        if message is not None:
            ctypes.memset(self.address, 0, len(self.clear))
        return message


class ErrorFlags:
    """The flags of all the plans of one op, eager kernel or graph."""

    def __init__(self, make_error: MakeError = error_for) -> None:
        self.pending: tuple[DeviceFlags, ...] = ()
        """While this is empty, `check` has nothing to do."""
        self._make_error = make_error
        self._flags: weakref.WeakKeyDictionary[Executable, DeviceFlags]
        self._flags = weakref.WeakKeyDictionary()

    def address(self, executable: Executable) -> int:
        """Where the flags of an executable on a GPU are, or 0 where it needs none."""
        with _lock:
            pool = _pools.setdefault(id(executable.driver), _FlagPool(executable.driver))
            if not executable.can_fail:
                return 0
            if executable not in self._flags:
                self._flags[executable] = pool.take(executable.messages, (self, executable))
                self.pending = tuple(self._flags.values())
            return self._flags[executable].address

    def check(self, is_late: bool = True) -> None:
        """Raises for what a GPU's kernels have reported so far."""
        for flags in self.pending:
            if bytes(flags.words) != flags.clear:
                return self._raise(is_late)
        return None

    def error(self, messages: Sequence[Sequence[str]], words: Iterable[int]) -> Exception:
        """The error for the flags of a call on the host."""
        return self._make_error(flagged_message(messages, words) or "", False)

    def _raise(self, is_late: bool) -> None:
        with _lock:  # the flags of an executable that is gone may be another's by now
            self.pending = tuple(self._flags.values())
        if messages := [message for flags in self.pending if (message := flags.take())]:
            raise self._make_error(messages[0] + " (in an earlier call)" * is_late, is_late)


@dataclass
class _FlagPool:
    """A device's flags. They are never freed: a captured graph may outlive its op."""

    driver: Driver
    slabs: list[Memory] = field(default_factory=list)
    room: int = 0
    owners: dict[DeviceFlags, list[weakref.ref[object]]] = field(default_factory=dict)

    def take(self, messages: Sequence[Sequence[str]], owners: Iterable[object]) -> DeviceFlags:
        """Flags that nothing else gets while all of `owners` live."""
        flags = DeviceFlags(self._place(len(messages)), messages)
        self.owners[flags] = [*map(weakref.ref, owners)]
        return flags

    def _place(self, count: int) -> int:
        size = count * FAULT_BYTES
        if size > self.room:
            for flags, owners in self.owners.items():
                is_idle = any(owner() is None for owner in owners) and not any(flags.words)
                if is_idle and len(flags.messages) >= count:
                    del self.owners[flags]
                    return flags.address
            self.room = max(size, _SLAB_BYTES)
            self.slabs.append(self.driver.allocate_shared(self.room))
        self.room -= size
        return self.slabs[-1].address + self.room


_pools: dict[int, _FlagPool] = {}
_lock = Lock()


def synchronize() -> None:
    """Waits for every device that Einsmith has used, and raises for a bad index or value."""
    with _lock:
        pools = [(pool.driver, list(pool.owners)) for pool in _pools.values()]
    _wait_and_raise(pools)


def synchronize_device(driver: Driver) -> None:
    """As `synchronize`, for one device."""
    with _lock:
        flags = list(_pools[id(driver)].owners) if id(driver) in _pools else []
    _wait_and_raise([(driver, flags)])


def _wait_and_raise(pools: Sequence[tuple[Driver, Sequence[DeviceFlags]]]) -> None:
    for driver, _ in pools:
        driver.synchronize()
    messages = [message for _, flags in pools for each in flags if (message := each.take())]
    if messages:
        raise error_for("; ".join(dict.fromkeys(messages)))
