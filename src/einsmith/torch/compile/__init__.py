"""The `torch.compile` back end. `specialization.py` shows the order of its stages."""

from einsmith.errors import FallbackWarning
from einsmith.torch.compile.entry import backend
from einsmith.torch.compile.report import Report

__all__ = ["FallbackWarning", "Report", "backend"]
