"""The order of the stages from a typed program to an artifact, and their dumps."""
