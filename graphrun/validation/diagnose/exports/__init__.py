"""Find where an export parts from its PyTorch module, and why."""
