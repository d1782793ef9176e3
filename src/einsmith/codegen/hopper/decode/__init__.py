"""Chains with few rows, as in flash-decoding: each warp streams keys of its own."""
