"""Tuning records and built kernels on disk."""
