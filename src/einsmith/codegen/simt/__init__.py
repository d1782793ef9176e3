"""The SIMT emitter: the tile IR as per-thread code, in CUDA C, HIP, OpenCL C or WGSL."""
