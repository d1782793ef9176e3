"""Guards, buffers and launches: the artifact behind calls, the store and export."""
