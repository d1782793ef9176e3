"""The schedule spaces and cost models of recurrences whose state stays on the chip."""
