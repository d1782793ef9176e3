"""The kernel cache behind ops, eager operators and graphs: from a program to its loaded kernels."""
