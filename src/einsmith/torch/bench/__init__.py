"""Timing whole models and their layers beside eager PyTorch and Inductor."""
