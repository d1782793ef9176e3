"""The errors and warnings that users are meant to see. Any other error is a fault of ours."""


class Error(Exception):
    """The base of every error that Einsmith raises on purpose."""


class ProgramError(Error):
    """The program, or an option that goes with it, is malformed."""


class ShapeError(Error):
    """The arguments do not fit the program."""


class TargetError(Error):
    """The target cannot build or run this here."""


class FallbackWarning(UserWarning):
    """A part of a graph is not fused, or runs in ATen."""


class StoreWarning(UserWarning):
    """The store is damaged or cannot be written, and Einsmith goes on without that part of it."""


def is_bad_index(message: str) -> bool:
    """Whether a failed run-time check with this message is an `IndexError`."""
    return "out of range" in message or "out of bounds" in message
