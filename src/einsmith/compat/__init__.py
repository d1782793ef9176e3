"""What users of Antares and AutoRT call: `compat.antares` and `compat.autort`."""
