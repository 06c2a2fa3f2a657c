"""A PyTorch module as the reference. All but `recording` import torch."""
