"""The chunked form of recurrences whose state is a sum of outer products."""
