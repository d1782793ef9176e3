"""Runs Triton's intermediate form with NumPy, so that GPU kernels can be tested without a GPU."""
