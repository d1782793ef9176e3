"""Schedule spaces, source, builds and launches for each kind of device."""
