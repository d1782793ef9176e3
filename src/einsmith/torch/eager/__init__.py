"""Eager dispatch: routing ATen's operators to the table, one call at a time."""
