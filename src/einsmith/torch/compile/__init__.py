"""The `torch.compile` back end. `edition.py` shows the order of its stages."""

from einsmith.torch.compile.edition import FallbackWarning
from einsmith.torch.compile.entry import backend
from einsmith.torch.compile.report import Report

__all__ = ["FallbackWarning", "Report", "backend"]
