"""What users of Antares and AutoRT call: `compat.antares.CustomOp`, and `compat.autort`."""
