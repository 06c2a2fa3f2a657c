"""A run's inputs: read from files, made up, and checked against the graph."""
