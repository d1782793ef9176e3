"""The vendor library, through PyTorch: which statements it can take, told from their structure."""
