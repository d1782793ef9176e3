"""The recurrence skeleton: a block keeps a tile of the state, and loops over the steps."""
