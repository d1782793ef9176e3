"""Triton source for NVIDIA and AMD GPUs, and the schedules worth trying there."""
