"""Long rows that a cluster of blocks holds in registers, and so reads once."""
