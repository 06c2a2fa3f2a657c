"""A PyTorch module as the reference. Only `recording` can be imported without torch."""
