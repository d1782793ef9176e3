"""The CPU emitter: C with vector types and OpenMP."""
