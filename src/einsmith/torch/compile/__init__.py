"""The `torch.compile` back end. `specialization.py` shows the order of its stages."""

from einsmith.torch.compile.entry import backend
from einsmith.torch.compile.report import Report
from einsmith.torch.compile.specialization import FallbackWarning

__all__ = ["FallbackWarning", "Report", "backend"]
