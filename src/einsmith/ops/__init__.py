"""The operator library on symbolic arrays. No framework is imported here."""
