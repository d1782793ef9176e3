"""Einsmith in PyTorch. Importing this registers the custom operators that traced programs call."""

from einsmith.torch import operator as _operator  # noqa: F401
from einsmith.torch.eager.switch import disable, enable, use
from einsmith.torch.gradients import backward

__all__ = ["backward", "disable", "enable", "use"]
