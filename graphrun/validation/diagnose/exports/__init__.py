"""Find where an export diverges from its PyTorch module, and why."""
