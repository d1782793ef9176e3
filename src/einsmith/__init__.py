"""Einsmith: write the math, get a fused, verified, tuned kernel."""
