"""Cutting a program into fused groups, and finding the structure of each."""
