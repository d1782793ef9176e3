"""The kernels of the manual's gallery, each beside the library that people use for it."""
