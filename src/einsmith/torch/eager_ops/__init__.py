"""Lowerings as functions of real tensors: traced once, and run as size-dynamic kernels."""
