"""Checks that take too long for CI, or need more than it has. Run each with `python -m`."""
