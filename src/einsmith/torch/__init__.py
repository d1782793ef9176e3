"""Einsmith in PyTorch. Importing this registers the custom operators that traced programs call."""

from einsmith.torch import operator as _operator  # noqa: F401
from einsmith.torch.gradients import Backward, backward

__all__ = ["Backward", "backward"]
