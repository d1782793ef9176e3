"""From text to a typed program, and what that program means."""
