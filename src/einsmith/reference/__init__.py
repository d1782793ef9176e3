"""The float64 reference evaluator, and the error bounds that kernels are held to."""
