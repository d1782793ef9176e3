"""The CPU back end: C with vector types and OpenMP."""
