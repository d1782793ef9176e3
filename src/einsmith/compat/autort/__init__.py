"""AutoRT's interface: `export` an op once, and call it as `ops.<name>` in any process."""

from einsmith.compat.autort import utils
from einsmith.compat.autort.operators import device, export, ops

__all__ = ["device", "export", "ops", "utils"]
