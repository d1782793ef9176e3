"""The eager door: ATen operators, run one at a time as size-dynamic kernels."""
