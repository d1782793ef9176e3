"""NVIDIA GPUs: building Triton and CUDA C, and running them. `backends/rocm` reuses most of it."""
