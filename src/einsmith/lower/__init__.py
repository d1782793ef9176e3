"""A group and a schedule become kernels in the tile IR."""
