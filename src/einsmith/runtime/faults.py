"""Faults on a device that runs ahead of the host, which are raised at a later time."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from einsmith.backends.driver import Driver, Memory
from einsmith.codegen.arguments import FAULT_BYTES
from einsmith.runtime.executable import Executable, fault_message
from einsmith.runtime.locks import Lock

_SLAB_BYTES = 16384


def is_bad_index(message: str) -> bool:
    return "out of range" in message or "out of bounds" in message


def error_for(message: str) -> Exception:
    """`IndexError` for what is out of range. Any other bad value is a `RuntimeError`."""
    return IndexError(message) if is_bad_index(message) else RuntimeError(message)


class Watch:
    """One executable's fault words, in memory that the device and the host share."""

    def __init__(self, address: int, messages: Sequence[Sequence[str]]) -> None:
        self.address = address
        self.messages = messages
        self.words = (ctypes.c_int32 * len(messages)).from_address(address)
        self._clear = bytes(self.words)

    def is_clear(self) -> bool:
        return bytes(self.words) == self._clear

    def take(self) -> str | None:
        """The fault that a kernel has reported since the last time, if any."""
        message = fault_message(self.messages, self.words)
        if message is not None:
            ctypes.memset(self.address, 0, len(self._clear))
        return message


@dataclass
class _Pool:
    """A device's fault words. They are never freed: a captured graph may outlive its op."""

    driver: Driver
    slabs: list[Memory] = field(default_factory=list)
    room: int = 0
    watches: dict[Watch, weakref.ref[object]] = field(default_factory=dict)

    def place(self, count: int) -> int:
        size = count * FAULT_BYTES
        if size > self.room:
            for watch, owner in self.watches.items():
                if owner() is None and len(watch.messages) >= count and watch.is_clear():
                    del self.watches[watch]
                    return watch.address
            self.room = max(size, _SLAB_BYTES)
            self.slabs.append(self.driver.allocate_shared(self.room))
        self.room -= size
        return self.slabs[-1].address + self.room


_pools: dict[int, _Pool] = {}
_lock = Lock()


def enrol(driver: Driver) -> None:
    """Makes `synchronize` wait for this device."""
    with _lock:
        _pools.setdefault(id(driver), _Pool(driver))


def watch(executable: Executable, owner: object) -> Watch:
    """Fault words for `executable`, which stay its own for as long as `owner` lives."""
    with _lock:
        enrol(executable.driver)
        pool = _pools[id(executable.driver)]
        made = Watch(pool.place(len(executable.messages)), executable.messages)
        pool.watches[made] = weakref.ref(owner)
        return made


def synchronize() -> None:
    """Waits for every device that Einsmith has used, and raises for a bad index or value."""
    with _lock:
        pools = [(pool.driver, list(pool.watches)) for pool in _pools.values()]
    _settle(pools)


def synchronize_device(driver: Driver) -> None:
    """As `synchronize`, for one device."""
    with _lock:
        watches = list(_pools[id(driver)].watches) if id(driver) in _pools else []
    _settle([(driver, watches)])


def _settle(pools: Sequence[tuple[Driver, Sequence[Watch]]]) -> None:
    for driver, _ in pools:
        driver.synchronize()
    messages = [message for _, watches in pools for each in watches if (message := each.take())]
    if messages:
        raise error_for("; ".join(dict.fromkeys(messages)))
