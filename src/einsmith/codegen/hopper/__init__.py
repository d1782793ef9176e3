"""Warp-specialised CUDA C for Hopper: one warp copies tiles while others multiply them."""
