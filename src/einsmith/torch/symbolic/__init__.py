"""Tensors as functions of their indices, and the builder that makes a program of them."""
