"""What an eager operator raises when its kernel has set an error flag."""

from __future__ import annotations

from einsmith.errors import is_bad_index


class KernelError(Exception):
    """A kernel has met bad data. It has run, so what it writes in place has changed."""

    is_late = False
    """Whether that was in an earlier call."""


class BadIndex(KernelError, IndexError):
    pass


class BadValue(KernelError, RuntimeError):
    pass


def kernel_error(message: str, is_late: bool) -> KernelError:
    error = (BadIndex if is_bad_index(message) else BadValue)(message)
    error.is_late = is_late
    return error
