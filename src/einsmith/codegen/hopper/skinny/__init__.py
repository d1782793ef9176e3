"""Products with few columns, on mma.sync: operands go from memory straight to registers."""
