"""The reference's values and error bounds at chosen points, under their documented name."""

from einsmith.reference.sampling import Expected, expect, sample

__all__ = ["Expected", "expect", "sample"]
