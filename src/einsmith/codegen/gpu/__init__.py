"""What the GPU families share: the choices of lanes and mappings, and what those cost."""
