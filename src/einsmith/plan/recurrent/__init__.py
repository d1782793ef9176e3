"""Recurrences whose state stays on the chip: one kernel loops over the steps."""
