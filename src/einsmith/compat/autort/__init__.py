"""AutoRT's interface: `export` an op once, and call it as `ops.<name>` in any process."""

from einsmith.compat.autort import utils
from einsmith.compat.autort.devices import device, profile
from einsmith.compat.autort.downloads import download
from einsmith.compat.autort.operators import export, ops

__all__ = ["device", "download", "export", "ops", "profile", "utils"]
