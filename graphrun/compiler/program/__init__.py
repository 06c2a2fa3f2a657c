"""A compiled model as plain data, which can be printed, compared and kept on disk."""
