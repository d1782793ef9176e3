"""ATen's operators as index programs. Each module here adds its own to the table."""
