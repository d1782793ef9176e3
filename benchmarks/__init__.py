"""The speed suite. Run it with `python -m benchmarks`."""
