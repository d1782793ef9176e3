"""From text to a typed program."""
