"""What a model is compared with, and how a graph is handed to it."""
