"""Who may supply a kernel: our own emitters, or a vendor library."""
