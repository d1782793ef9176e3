"""Emitters with their schedule spaces: from a kernel in the tile IR to source."""
