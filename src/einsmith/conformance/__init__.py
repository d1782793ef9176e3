"""The tests that a back end must pass. Run them with `python -m einsmith.conformance TARGET`."""

from einsmith.conformance.checks import CHECKS, check
from einsmith.conformance.trial import Failure

__all__ = ["CHECKS", "Failure", "check"]
