"""Einsmith in PyTorch. Importing this registers the custom operators that traced programs call."""

from einsmith.torch import operator as _operator  # noqa: F401
from einsmith.torch.eager.switch import disable, enable, use
from einsmith.torch.gradients import backward
from einsmith.torch.private_device import device

__all__ = ["backward", "device", "disable", "enable", "use"]
