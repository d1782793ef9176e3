"""Building, loading and launching kernels on each kind of device."""
