"""What the GPU emitters share: the choices of dims and mappings, and what those cost."""
