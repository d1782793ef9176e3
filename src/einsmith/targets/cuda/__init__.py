"""Building Triton source, and running it on NVIDIA GPUs or on the host."""
