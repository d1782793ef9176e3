"""The Python interface: ops, their arguments, and the choice of a kernel for each call."""
