"""The errors that a user's mistake can cause. Anything else is a fault of ours."""


class Error(Exception):
    """The base of every error that Einsmith raises on purpose."""


class ProgramError(Error):
    """The program, or an option that goes with it, is malformed."""


class ShapeError(Error):
    """The arguments do not fit the program."""


class TargetError(Error):
    """The target cannot build or run this here."""
