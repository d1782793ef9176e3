"""NVIDIA GPUs: building Triton and CUDA C, and running them. `targets/rocm` reuses most of it."""
