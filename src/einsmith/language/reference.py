"""The reference evaluator, under its documented name."""

from einsmith.reference.evaluator import evaluate

__all__ = ["evaluate"]
