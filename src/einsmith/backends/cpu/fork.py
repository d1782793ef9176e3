"""Keeps OpenMP usable in a forked child."""

from __future__ import annotations

import ctypes
import os
from functools import cache


@cache
def guard_forks() -> None:
    """libgomp's child waits for threads that it did not inherit, unless they were let go first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_release_threads)


def _release_threads() -> None:
    soft = 1
    try:
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD | os.RTLD_NOW).omp_pause_resource_all(soft)
    except (OSError, AttributeError):
        return  # not loaded, so it has no threads
