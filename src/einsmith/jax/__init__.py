"""Ops in JAX. Nothing here is public: an op finds it when it is given JAX's arrays."""
